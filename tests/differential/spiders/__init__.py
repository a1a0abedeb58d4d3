"""Small spiders in the styles that people write. Each subclass of `Case` with a name is tested.

A spider must give the same items in whatever order its responses come. Its items must be flat and
have the same fields, because Convoy exports them from a table. It should make 30 to 70 requests.
"""

"""A worker's side of the exchange with the store."""

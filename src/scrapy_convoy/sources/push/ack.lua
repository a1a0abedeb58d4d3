-- ack.lua: delete a batch that take.lua staged, now that it is queued.
-- KEYS: the staging list.  ARGV: the batch's token.  Returns 1, or 0 if it was already dropped.
if redis.call('LINDEX', KEYS[1], 0) == ARGV[1] then
  return redis.call('DEL', KEYS[1])
end
return 0

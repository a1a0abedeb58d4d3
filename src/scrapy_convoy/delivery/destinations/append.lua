-- append.lua: add a batch to the item list, unless the ledger has it.
-- KEYS: list, ledger.  ARGV: batch id, its entry, the ledger's generation, then its documents.
-- Returns what the ledger holds: where in the list the batch began, a comma, how many documents the
-- run had appended after it, a colon, and the entry. In another generation it returns that number.
-- Besides batches, the ledger has the fields `generation` and `appended`.
local recorded, generation, appended = unpack(
  redis.call('HMGET', KEYS[2], ARGV[1], 'generation', 'appended'))
if recorded then return recorded end

-- A script that fails is not rolled back, so all that can fail comes before the first write.
appended = string.format('%d', (appended or 0) + #ARGV - 3)
recorded = redis.call('LLEN', KEYS[1]) .. ',' .. appended .. ':' .. ARGV[2]
if redis.acl_check_cmd and not (redis.acl_check_cmd('RPUSH', KEYS[1], '')
    and redis.acl_check_cmd('HSET', KEYS[2], '', '')) then
  return redis.error_reply('NOPERM this user may not run RPUSH and HSET on the list and its ledger')
end
if #ARGV == 3 then return recorded end
if (generation or '0') ~= ARGV[3] then return tonumber(generation or 0) end

for first = 4, #ARGV, 1000 do
  redis.call('RPUSH', KEYS[1], unpack(ARGV, first, math.min(first + 999, #ARGV)))
end
redis.call('HSET', KEYS[2], ARGV[1], recorded, 'appended', appended)
return recorded

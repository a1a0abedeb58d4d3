-- take.lua: move a batch of start messages to a staging list, until ack.lua deletes it.
-- KEYS: the start key, its staging list.  ARGV: a new token, the run, the most to take, the lease.
-- Returns the token and the messages; an empty token alone if another run has them; or nothing.
-- The staging list holds a token, a run and a time, then the messages.
local key, staging = KEYS[1], KEYS[2]
local token, run, limit, lease = ARGV[1], ARGV[2], tonumber(ARGV[3]), tonumber(ARGV[4])
local now = tonumber(redis.call('TIME')[1])

local messages
local head = redis.call('LRANGE', staging, 0, 2)
if #head > 0 then
  if head[2] ~= run then
    if now <= tonumber(head[3]) + lease then return {''} end
    redis.call('LSET', staging, 1, run)
    redis.call('LSET', staging, 2, now)
  end
  token, messages = head[1], redis.call('LRANGE', staging, 3, -1)
else
  local kind = redis.call('TYPE', key).ok
  if kind == 'list' then
    messages = redis.call('LRANGE', key, 0, limit - 1)
  elseif kind == 'set' then
    messages = redis.call('SRANDMEMBER', key, limit)
  elseif kind == 'zset' then
    messages = redis.call('ZREVRANGE', key, 0, limit - 1)
  else
    return {}
  end
  -- A script that fails is not rolled back, so the copy comes first.
  redis.call('RPUSH', staging, token, run, now, unpack(messages))
  if kind == 'list' then
    redis.call('LTRIM', key, #messages, -1)
  else
    redis.call(kind == 'set' and 'SREM' or 'ZREM', key, unpack(messages))
  end
end
table.insert(messages, 1, token)
return messages

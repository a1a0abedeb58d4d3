-- streams.lua: the keys of streams, and how lines are added to one.
-- stream:NAME is a list of the lines that are kept. `stream-ends` has each stream's last number.

local Streams = {LINES = PROJECT .. 'stream:', ENDS = PROJECT .. 'stream-ends'}

function Streams.append(name, lines)
  call_many('RPUSH', Streams.LINES .. name, lines)
  call('HINCRBY', Streams.ENDS, name, #lines)
end

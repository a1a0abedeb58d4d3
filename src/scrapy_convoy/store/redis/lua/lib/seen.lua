-- seen.lua: the run's seen-set. It takes about 20 bytes a fingerprint, far less than a Redis set.
-- RUN:seen is a hash of buckets, each a string of 16-byte fingerprints, which the client has
-- hashed so that they spread evenly. It grows by linear hashing, one bucket at a time, so a
-- lookup costs the same at any size.

local Seen = {}
do
  local KEY, WIDTH, PER_BUCKET = RUN .. ':seen', 16, 24
  local byte, find, sub = string.byte, string.find, string.sub
  local buckets, changed = {}, {}
  local span  -- the least power of two that is above the number of the last bucket

  local function address(text, at)
    local a, b, c, d = byte(text, at, at + 3)
    local number = (((a * 256 + b) * 256 + c) * 256 + d) % span
    return number < state.buckets and number or number - span / 2
  end

  local function measure()
    span = span or 1
    while span < state.buckets do span = span * 2 end
  end

  local function split()
    local new = state.buckets
    state.buckets = new + 1
    measure()
    local old = new - span / 2
    local content, stay, move = buckets[old] or call('HGET', KEY, old) or '', {}, {}
    for at = 1, #content, WIDTH do
      push(address(content, at) == new and move or stay, sub(content, at, at + WIDTH - 1))
    end
    buckets[old], buckets[new] = table.concat(stay), table.concat(move)
    changed[old], changed[new] = true, true
  end

  -- Read the buckets of these fingerprints. Call this before any other use of them.
  function Seen.load(fingerprints)
    measure()
    local missing = {}
    for _, fingerprint in ipairs(fingerprints) do
      local number = address(fingerprint, 1)
      if not buckets[number] then
        buckets[number] = ''
        push(missing, number)
      end
    end
    for i, content in ipairs(get_many(KEY, missing)) do buckets[missing[i]] = content or '' end
  end

  -- Like `load`, but first adds enough buckets for all of them.
  function Seen.expect(fingerprints)
    while state.seen + #fingerprints > state.buckets * PER_BUCKET do split() end
    Seen.load(fingerprints)
  end

  function Seen.has(fingerprint)
    return find(buckets[address(fingerprint, 1)], fingerprint, 1, true) ~= nil
  end

  -- True if it is new.
  function Seen.add(fingerprint)
    local number = address(fingerprint, 1)
    if find(buckets[number], fingerprint, 1, true) then return false end
    buckets[number], changed[number] = buckets[number] .. fingerprint, true
    state.seen = state.seen + 1
    return true
  end

  function Seen.forget(fingerprints)
    Seen.load(fingerprints)
    for _, fingerprint in ipairs(fingerprints) do
      local number = address(fingerprint, 1)
      local content = buckets[number]
      local at = find(content, fingerprint, 1, true)
      if at then
        buckets[number], changed[number] = sub(content, 1, at - 1) .. sub(content, at + WIDTH), true
        state.seen = state.seen - 1
      end
    end
  end

  function Seen.save()
    local fields = {}
    for number in pairs(changed) do push_pair(fields, number, buckets[number]) end
    call_many('HSET', KEY, fields)
  end
end

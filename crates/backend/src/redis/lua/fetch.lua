-- Reads a page of the messages after a position, each with its link. `Page` in payload.rs reads it.
--
-- ARGV[4] on: K, the position, the last tombstone that the reader has acted on, and three flags:
-- whether it follows on from the position, rather than loading the buffer; whether it got the
-- position from an earlier master; and whether it has subscribers. Then the key of recent publishes,
-- whether the channel is a backup, and whether this master is new to the reader.

local PAGE_BYTES = 4 * 1024 * 1024
local UNLIMITED = 4294967295
local compare = Channel.compare

local K, position, is_following = ARGV[4], ARGV[5], ARGV[7] == '1'
local prefix, list = K .. ':msg:', K .. ':messages'
-- What a replica has yet to get would look lost.
Common.require_master(K)
if ARGV[8] == '1' then
  Channel.check_for_loss(K, position)
end

---@type (string|false)[]
local state = call('HMGET', K, 'current_message', 'max_stored_messages', 'origin', 'lost', 'lost_noticed', 'emptied',
  'keyed', 'keys')
-- By itself, this tells only a reader that is new. Any other has heard what came before.
if compare(state[6], state[5]) > 0 then
  state[5] = state[6]
end
---@type string|false
local tombstone = call('GET', K .. ':deleted')
if ARGV[11] == '1' and not state[1] then
  -- K has been evicted. The list still shows whether the last message is missing too.
  state[1] = call('LINDEX', list, '0')
  -- Nothing shows which keys the channel had.
  state[7], state[8] = string.match(state[1] or '', '^%d+'), tostring(UNLIMITED)
end
local is_deleted = is_following and compare(tombstone, position) >= 0 and compare(tombstone, ARGV[6]) > 0
local last, origin = is_deleted and tombstone or state[1], state[3] or (Channel.ends_at(tombstone) and tombstone)
if not (last or state[3]) then
  -- A Redis that is full still serves subscribers.
  local ok, begun = ARGV[9] == '1', nil
  if ok then
    ok, begun = pcall(Channel.begin, K, ARGV[10])
  end
  origin = ok and begun or origin
  if call('TTL', K) == -1 then
    call('EXPIRE', K, MEMORY)
  end
end

--- The id that a message links to; false for a channel's first, and nil if the message is gone.
---@param id string
---@return string|false|nil
local function previous_of(id)
  ---@type (string|false)[]
  local links = call('HMGET', prefix .. id, 'time', 'prev', 'prev_time', 'prev_tag')
  local previous = links[2] or (links[3] and links[3] ~= '0' and links[3] .. ':' .. (links[4] or '0'))
  -- The second test keeps a corrupt link from making a loop.
  if links[1] and compare(previous, id) < 0 then
    return previous
  end
  return nil
end

-- Newest first. A follower needs the messages outside the buffer too, which only links lead to.
---@type string[]
local ids = {}
---@type string|false|nil
local reached = is_following and last
while reached and compare(reached, position) > 0 do
  ids[#ids + 1], reached = reached, previous_of(reached)
end
if not reached and not is_deleted then
  local oldest = ids[#ids]
  for _, id in ipairs(call('LRANGE', list, '0', '-1')) do
    if compare(id, position) > 0 and (not oldest or compare(id, oldest) < 0) then
      ids[#ids + 1], oldest = id, id
    end
  end
end

local now = tonumber(call('TIME')[1])
local parts, bytes, is_last = { '' }, 0, true
for n = #ids, 1, -1 do
  if bytes > PAGE_BYTES then
    is_last = false
    break
  end
  local key = prefix .. ids[n]
  ---@type (string|false)[]
  local message = call('HMGET', key, 'data', 'content_type', 'eventsource_event', 'compression', 'ttl', 'unbuffered',
    'origin', 'labels')
  if message[1] then
    local previous = previous_of(ids[n])
    local time, tag = Common.split(ids[n])
    -- C nchan and version 0.1 note no origin in a message. The channel's is theirs if it is older.
    local own_origin = message[7] or (compare(origin, ids[n]) < 0 and origin)
    local link_time, link_tag = Common.split(previous or own_origin)
    local ttl = tonumber(message[5])
    ttl = ttl and ttl + math.min(time - now, 0) or call('TTL', key)
    parts[#parts + 1] = pack(math.max(ttl, 1), time, tag, link_time, link_tag, message[1], message[2] or '',
      message[3] or '', message[4] == '1' and 1 or 0, not previous, message[6] ~= '1', message[8] or '')
    bytes = bytes + #parts[#parts] + 100
  end
end

---@param id string|false|nil
---@return string
local function packed(id)
  return pack(Common.split(id))
end
parts[1] = packed(last or origin) .. pack(not last) .. packed(tombstone) .. packed(state[4]) .. packed(state[5])
    .. pack(is_deleted, tombstone == '1', tonumber(state[2]) or UNLIMITED, call('LLEN', list), is_last, now)
    .. pack(ARGV[12] == '1' and Common.may_have_dropped_keys(), tonumber(state[7]) or 0, tonumber(state[8]) or 0)
return table.concat(parts)

-- Reads the messages after a position, up to a page of them.
-- ARGV[3] on: K, the position's time and tag, and whether subscribers are waiting there ("live").
--
-- A live reader needs every message, buffered or not, and is told if that cannot be: the verdict
-- is then "missed" or "deleted", and the messages are the whole buffer.

local PAGE_BYTES = 4 * 1024 * 1024
local UNLIMITED = 4294967295

local K, is_live = ARGV[3], ARGV[6] == '1'
local from_time, from_tag = tonumber(ARGV[4]) or 0, tonumber(ARGV[5]) or 0
local prefix, list = K .. ':msg:', K .. ':messages'

--- Below, at or above 0 as the id is before, at or after the position.
---@param id string|false
---@return integer
local function order(id)
  local time, tag = Common.split(id)
  return time ~= from_time and time - from_time or tag - from_tag
end

--- Follows the links back to the position.
---@param id string|false the channel's last
---@return string[]|nil ids newest first; nil if a message is gone
---@return boolean is_joined false if the channel began after the position, or ends before it
local function walk_back(id)
  local ids = {}
  while id and order(id) > 0 do
    local links = call('HMGET', prefix .. id, 'time', 'prev', 'prev_time', 'prev_tag')
    local previous = links[2] or (links[3] and links[3] ~= '0' and links[3] .. ':' .. (links[4] or '0'))
    -- The second test keeps a corrupt link from making this loop for ever.
    local time, tag = Common.split(id)
    local previous_time, previous_tag = Common.split(previous)
    if not links[1] or previous_time > time or (previous_time == time and previous_tag >= tag) then
      return nil, false
    end
    ids[#ids + 1], id = id, previous
  end
  return ids, order(id) == 0
end

---@type (string|false)[]
local state = call('HMGET', K, 'current_message', 'max_stored_messages')
local verdict = 'continues'
---@type string[]|nil
local ids
if is_live then
  local is_joined
  ids, is_joined = walk_back(state[1])
  -- Our own delete leaves the last id; C nchan's leaves a flag.
  local grave = from_time > 0 and not is_joined and call('GET', K .. ':deleted')
  if grave and ((grave == '1' and ids) or order(grave) >= 0) then
    verdict, ids = 'deleted', nil
  elseif not ids then
    verdict = 'missed'
  end
  if not ids then
    from_time, from_tag = 0, 0
  end
end
---@type string[]
local candidates = ids or call('LRANGE', list, '0', '-1')

local now = tonumber(call('TIME')[1])
local parts, bytes, is_last = { '' }, 0, 1
for n = #candidates, 1, -1 do
  if bytes > PAGE_BYTES then
    is_last = 0
    break
  end
  local id = candidates[n]
  ---@type (string|false)[]
  local message = order(id) > 0
      and call('HMGET', prefix .. id, 'data', 'content_type', 'eventsource_event', 'compression', 'ttl', 'unbuffered')
      or {}
  if message[1] then
    local time, tag = Common.split(id)
    local ttl = tonumber(message[5])
    ttl = ttl and ttl + math.min(time - now, 0) or call('TTL', prefix .. id)
    parts[#parts + 1] = pack(math.max(ttl, 1), time, tag, 0, 0, message[1], message[2] or '', message[3] or '',
      message[4] == '1' and 1 or 0, message[6] == '1' and 0 or 1)
    bytes = bytes + #parts[#parts] + 100
  end
end
local time, tag = Common.split(state[1])
parts[1] = pack(verdict, time, tag, tonumber(state[2]) or UNLIMITED, call('LLEN', list), is_last)
return table.concat(parts)

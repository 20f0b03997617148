-- Stores and announces a batch of messages; see Common.each_run.
-- ARGV[5] is the earliest second for an id, and ARGV[6] the size from which a body is announced by key.

-- How long a message outside the buffer stays for servers that still have to fetch it.
local GRACE = 5
-- C nchan reads tags as 16 signed bits, and keys into 255 bytes.
local LAST_TAG, LONGEST_KEY = 32767, 255

---@type string[]
local clock = call('TIME')
local now = tonumber(clock[1]) or 0
local earliest = math.max(now, tonumber(ARGV[5]) or 0)
local inline_limit = tonumber(ARGV[6]) or 0

--- A field and its value, if it has one, before further arguments. Tables cost Redis more than commands do.
---@param name string
---@param value string|false|nil
---@param ... string
---@return string ...
local function optional(name, value, ...)
  if value then
    return name, value, ...
  end
  return ...
end

--- The last id that a deleted channel of this name can have used.
---@param K string
---@return integer time, integer tag
local function last_deleted(K)
  ---@type string|false
  local grave = call('GET', K .. ':deleted')
  if grave ~= '1' then
    return Common.split(grave)
  end
  -- C nchan leaves only a flag, for five seconds.
  local age = 5000 - call('PTTL', K .. ':deleted')
  return now + math.floor((tonumber(clock[2]) / 1000 - age + 1) / 1000), LAST_TAG
end

---@param at integer
---@param count integer
---@return integer, integer, integer, integer, integer
local function publish(at, count)
  local K, limit_text, ttl_text = ARGV[at], ARGV[at + 2], ARGV[at + 3]
  local limit, ttl = tonumber(limit_text) or 0, tonumber(ttl_text) or 0
  local prefix, list, topic = K .. ':msg:', K .. ':messages', K .. ':pubsub'
  ---@type (string|false)[]
  local state = call('HMGET', K, 'current_message', 'max_stored_messages', 'fake_subscribers', 'subscribers',
    'last_seen_fake_subscriber', 'announced_by_key', 'tended')
  local previous = state[1]
  local time_text, tag_text = string.match(previous or '', '^(%d+):(%d+)$')
  local time, tag = tonumber(time_text) or 0, tonumber(tag_text) or 0
  if not previous then
    time, tag = last_deleted(K)
  end

  -- Messages that the run itself pushes out of the buffer are only announced, unless some server
  -- may have to fetch its way past them.
  local by_key = false
  for i = at + 4, at + 4 * count, 4 do
    by_key = by_key or (limit > 0 and #ARGV[i] >= inline_limit and #prefix + 16 <= LONGEST_KEY)
  end
  local lingers = by_key or (tonumber(state[6]) or 0) + GRACE > now
  local skipped = (lingers or limit == 0) and 0 or count - limit

  local ids = {}
  local first_time, first_tag, before_last
  for n = 1, count do
    local i = at + 4 * n
    local body, content_type, event, deflate = ARGV[i], ARGV[i + 1], ARGV[i + 2], ARGV[i + 3]
    local previous_time, previous_tag, previous_time_text, previous_tag_text = time, tag, time_text, tag_text
    if time < earliest then
      time, tag, time_text = earliest, 0, earliest == now and clock[1]
    elseif tag < LAST_TAG then
      tag = tag + 1
    else
      time, tag, time_text = time + 1, 0, nil
    end
    time_text, tag_text = time_text or string.format('%d', time), string.format('%d', tag)
    local id = time_text .. ':' .. tag_text
    local key = prefix .. id

    -- `time` is there already, unless the previous message has expired and this recreates it.
    local is_linked = previous and previous_time_text
    if is_linked and (n == 1 or n > skipped + 1)
        and call('HSET', prefix .. previous, 'next', id, 'time', previous_time_text) == 2 then
      call('DEL', prefix .. previous)
      is_linked = false
    end
    if not is_linked then
      previous_time, previous_tag, previous_time_text, previous_tag_text = 0, 0, '0', '0'
    end
    if n > skipped then
      call('HSET', key, 'id', id, 'time', time_text, 'tag', tag_text, 'prev_time', previous_time_text, 'prev_tag',
        previous_tag_text, 'ttl', ttl_text, 'content_type', content_type, 'eventsource_event', event, 'compression',
        deflate, 'data', body, optional('prev', previous))
      if limit == 0 then
        call('HSET', key, 'unbuffered', '1')
        call('EXPIRE', key, math.min(ttl, GRACE))
      else
        call('EXPIRE', key, ttl_text)
        ids[#ids + 1] = id
      end
    end

    local is_inline = not by_key or #body < inline_limit
    local payload = is_inline and { 'msg', ttl, time, tag, previous_time, previous_tag, body, content_type, event,
      deflate == '1' and 1 or 0 } or { 'msgkey', time, tag, key }
    if n == 1 then
      first_time, first_tag = time, tag
      if state[2] ~= limit_text then
        payload[1] = 'max_msgs+' .. payload[1]
        table.insert(payload, 2, limit)
      end
    end
    call(Common.announce, topic, pack(payload))
    before_last, previous = previous, id
  end

  -- Pruning and the channel's life need looking after once a second, and when the timeout changes.
  local tended = clock[1] .. ' ' .. ttl_text
  local is_due = state[7] ~= tended
  call('HSET', K, 'current_message', previous,
    optional('time', (not state[1] or first_tag == 0 or time ~= first_time) and time_text,
      optional('prev_message', before_last,
        optional('tended', is_due and tended,
          optional('announced_by_key', by_key and clock[1],
            optional('max_stored_messages', state[2] ~= limit_text and limit_text))))))

  ---@type integer
  local length = #ids > 0 and call('LPUSH', list, unpack(ids)) or call('LLEN', list)
  local is_new_list, is_pruned = length == #ids, false
  if length > limit then
    ---@type string[]
    local cut = length == limit + 1 and { call('RPOP', list) } or call('RPOP', list, length - limit)
    for _, id in ipairs(cut) do
      -- Expiry works from the old end: behind a message that is still there, nothing is pruned.
      is_pruned = (lingers and call('EXPIRE', prefix .. id, GRACE) or call('DEL', prefix .. id)) == 1
    end
  end
  local kept = math.min(length, limit)
  if is_due and not is_pruned then
    length = length - kept + Common.prune(K, kept, #ids)
  end

  -- The margin spares a busy channel three commands a second.
  if is_due or is_new_list then
    ---@type integer
    local left = call('TTL', K)
    if left <= ttl + 1 then
      Common.expire(K, ttl + 1 + math.min(math.floor(ttl / 60), 60))
    elseif is_new_list then
      call('EXPIRE', list, left)
    end
  end

  local subscribers = Common.subscribers(K, state[3], state[4])
  return math.min(length - #ids + 1, limit), subscribers, tonumber(state[5]) or 0, first_time, first_tag
end

return Common.each_run(publish)

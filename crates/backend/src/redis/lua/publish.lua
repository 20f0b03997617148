-- Stores and announces a batch of messages; see batch.lua.
--
-- A channel's ids count up from its last. When Redis may have lost later ones, counting on would
-- repeat them, so the channel skips to `Channel.high_id`. No id is ever given ahead of that: a run that
-- would need one is answered EARLY, and sent again. The arguments for the skip are ARGV[7] on: eight
-- letters that name this master, the key of recent publishes, the highest id that the sender knows
-- of, and the last second that an earlier master can have used.
-- ARGV[11] is the size from which a body is announced by key.

-- C nchan reads keys into 255 bytes.
local LONGEST_KEY = 255
local HOUR = 3600
-- In microseconds; a whole batch needs a third of it. Ids that are further ahead come from another
-- clock, and waiting for them would stop the channel.
local LONGEST_WAIT = 100000

---@type string[]
local clock = call('TIME')
local now = tonumber(clock[1]) or 0
local master, recent_key, inline_limit = ARGV[7], ARGV[8], tonumber(ARGV[11]) or 0
local former_second = tonumber(ARGV[10]) or 0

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

--- The highest id that Redis can have lost, given the last that it has.
---@param time integer
---@param tag integer
---@param floor string? what `Channel.high_id` was when the loss was found, if that was not just now
---@return integer time, integer tag
local function skip_lost_ids(time, tag, floor)
  local id = Channel.id(time, tag)
  -- A channel whose ids were set far ahead must not take the others with it.
  local known = Common.split(ARGV[9]) <= now + HOUR and ARGV[9] or id
  for _, other in ipairs({ known, floor or Channel.id(Channel.high_id(now, clock[2])) }) do
    id = Channel.compare(other, id) > 0 and other or id
  end
  return Common.split(id)
end

--- What `Channel.high_id` was when a publish first found that the channel has to skip. The ids after it
--- are free for as long as K keeps this note, since whatever gives or loses one of them voids it.
---@param K string
---@param previous string|false the channel's last id
---@return string
local function floor_of(K, previous)
  local state = master .. ' ' .. (previous or '0:0')
  local noted_state, floor = string.match(call('HGET', K, 'floor') or '', '^(.*) (%S+)$')
  if noted_state ~= state or Common.split(floor) + GRACE < now then
    floor = Channel.id(Channel.high_id(now, clock[2]))
    call('HSET', K, 'floor', state .. ' ' .. floor)
    if call('TTL', K) < 0 then
      call('EXPIRE', K, MEMORY)
    end
  end
  return floor
end

--- The answer to each channel that has a run waiting. Its later runs must not overtake that.
---@type table<string, string>?
local waiting = nil

--- Fails with EARLY and the milliseconds to wait, unless the clock has got to this id.
---@param K string
---@param time integer
---@param tag integer
local function require_clock(K, time, tag)
  local start = (time - now) * 1000000 - tonumber(clock[2])
  local lead = start + (tag - HIGH_TAG) * TICK
  if lead > 0 and lead <= LONGEST_WAIT then
    waiting = waiting or {}
    -- The next second has tags of its own.
    waiting[K] = string.format('EARLY %d', math.ceil(math.min(lead, start + 1000000) / 1000))
    error(waiting[K], 0)
  end
end

-- The hash of recent publishes has the channels that got an id in this second, which tells a channel
-- that Redis has lost from a new one. Up to its second `unsure`, it may lack some.
---@type (string|false)[]?, boolean, integer, string[]?
local recent, is_current, unsure, additions = nil, false, 0, nil

---@param K string
---@return string|false value the channel's field, if the hash is of this second and this master
local function read_recent(K)
  local is_first = not recent
  recent = call('HMGET', recent_key, 'second', 'master', 'unsure', K)
  if is_first then
    unsure = math.max(tonumber(recent[3]) or 0, former_second)
    if recent[2] ~= master and (recent[2] or Common.may_have_lost_keys()) then
      unsure = math.max(unsure, (skip_lost_ids(0, 0)))
    end
  end
  is_current = recent[1] == clock[1] and recent[2] == master
  return is_current and recent[4]
end

---@param fields string[]
local function add_to_recent(fields)
  if not recent then
    read_recent(fields[1])
  end
  if is_current then
    call('HSET', recent_key, unpack(fields))
  else
    call('UNLINK', recent_key)
    call('HSET', recent_key, 'second', clock[1], 'master', master, 'unsure', unsure, unpack(fields))
    call('EXPIRE', recent_key, HOUR)
  end
end

--- For a channel without a last id: the id to count on from, its origin if it has one, and the
--- tombstone at which it ends, if any.
---@param K string
---@param origin string|false
---@return integer time, integer tag, string|false origin, string|false tombstone
local function first_id(K, origin)
  ---@type string|false
  local tombstone = call('GET', K .. ':deleted')
  local time, tag, ending = 0, 0, Channel.ends_at(tombstone) and tombstone
  if tombstone == '1' then
    -- C nchan leaves only this flag, for five seconds.
    local age = 5000 - call('PTTL', K .. ':deleted')
    time, tag = now + math.floor((tonumber(clock[2]) / 1000 - age + 1) / 1000), LAST_TAG
  elseif tombstone then
    time, tag = Common.split(tombstone)
    origin = origin or ending
  end
  if origin and Channel.compare(origin, Channel.id(time, tag)) > 0 then
    time, tag = Common.split(origin)
  end
  -- A delete leaves its tombstone there too. If the two agree, nothing has been lost since.
  ---@type string|false
  local seen = read_recent(K)
  if (seen and seen ~= tombstone) or now <= unsure then
    time, tag = skip_lost_ids(time, tag, floor_of(K, false))
  end
  return time, tag, origin, ending
end

--- The new value of the field `master`: this master's name, then for each recent change of master the
--- last id before and the first after. What lay between is lost; see `Channel.check_for_loss`.
---@param old string|false
---@param last string|false
---@param first string
---@return string
local function note_takeover(old, last, first)
  local new = master .. ' ' .. (last or '0:0') .. ' ' .. first
  if old then
    for before, after in string.gmatch(old, ' (%S+) (%S+)') do
      if Common.split(after) + HOUR <= now then
        break
      elseif #new >= 1000 then
        -- One pair stands for all that have no room.
        return new .. ' 0:0 ' .. after
      end
      new = new .. ' ' .. before .. ' ' .. after
    end
  end
  return new
end

--- Ends a message that has left the buffer.
---@param key string
---@param lingers boolean
---@return boolean was_there
local function discard(key, lingers)
  return (lingers and call('EXPIRE', key, GRACE) or call('DEL', key)) == 1
end

-- Tables and new strings cost Redis as much as commands do, so all runs share these.
---@type string[], any[]
local ids, inline = {}, { 'msg', 0, 0, 0, 0, 0, '', '', '', 0 }
local tended_ttl, tended = '', ''

---@param at integer
---@param count integer
---@param is_final boolean
---@param is_first_key boolean? nil without a key
---@return integer, integer, integer, integer, integer
local function publish(at, count, is_final, is_first_key)
  local K, ttl_text = ARGV[at], ARGV[at + 3]
  if waiting and waiting[K] then
    error(waiting[K], 0)
  end
  if is_first_key then
    Channel.check_for_lost_keys(K, now - KEY_LIFETIME)
  end
  local ttl = Batch.numbers[ttl_text]
  local prefix, list, topic = K .. ':msg:', K .. ':messages', K .. ':pubsub'
  ---@type (string|false)[]
  local state = call('HMGET', K, 'current_message', 'max_stored_messages', 'fake_subscribers', 'subscribers',
    'last_seen_fake_subscriber', 'announced_by_key', 'tended', 'master', 'origin', 'final', 'keyed')
  if state[10] and now <= tonumber(state[10]) then
    error('ENDED', 0)
  end
  local limit, limit_text = Batch.buffer_length(ARGV[at + 2], state[2])
  local previous = state[1]
  local time_text, tag_text = string.match(previous or '', '^(%d+):(%d+)$')
  local time, tag = time_text == clock[1] and now or tonumber(time_text) or 0, tonumber(tag_text) or 0
  local previous_time, previous_tag = time, tag
  local is_new_master = not state[8] or string.sub(state[8], 1, 8) ~= master
  ---@type string|false, string|false
  local origin, tombstone = false, false
  if not previous then
    time, tag, origin, tombstone = first_id(K, state[9])
  elseif is_new_master and (state[8] or now <= former_second)
      -- A master that is promoted again has its old name here.
      or now <= former_second and (time < former_second or time == former_second and tag < HIGH_TAG) then
    time, tag = skip_lost_ids(time, tag, floor_of(K, previous))
  end
  if tag + count > HIGH_TAG and time >= now then
    require_clock(K, time, tag + count)
  end
  if tombstone then
    call('SET', K .. ':deleted', '0' .. tombstone, 'KEEPTTL')
  end

  -- Messages that the run itself pushes out of the buffer are only announced, unless some server
  -- may have to fetch its way past them.
  local by_key = false
  for i = at + 4, at + 4 * count, 4 do
    by_key = by_key or (limit > 0 and #ARGV[i] >= inline_limit and #prefix + 16 <= LONGEST_KEY)
  end
  -- After a change of master, servers fetch what they have missed only once all have checked it.
  local is_fetched = by_key or (is_new_master and state[8] ~= false)
  local lingers = is_fetched or state[6] and (tonumber(state[6]) or 0) + GRACE > now
  local skipped = (lingers or limit == 0) and 0 or count - limit

  if not previous and skipped > 0 then
    -- A replica or a full Redis refuses the first write. That has to come before any announcement.
    call('HSET', K, 'time', clock[1])
  end

  local stored = 0
  local first, first_time, first_tag, before_last
  for n = 1, count do
    local i = at + 4 * n
    local body, content_type, event = ARGV[i], ARGV[i + 1], ARGV[i + 2]
    local deflate, labels = Batch.options(ARGV[i + 3])
    local previous_time_text, previous_tag_text = time_text, tag_text
    if time < now then
      time, tag = now, 0
    elseif tag < LAST_TAG then
      tag = tag + 1
    else
      time, tag = time + 1, 0
    end
    time_text, tag_text = time == now and clock[1] or string.format('%d', time), string.format('%d', tag)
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
        deflate, 'data', body, optional(previous and 'prev' or 'origin', previous or origin))
      if labels then
        call('HSET', key, 'labels', labels)
      end
      if limit == 0 then
        call('HSET', key, 'unbuffered', '1')
        call('EXPIRE', key, math.min(ttl, GRACE))
      else
        call('EXPIRE', key, ttl_text)
        stored = stored + 1
        ids[stored] = id
      end
    end

    local is_inline = not by_key or #body < inline_limit
    local payload = inline
    if is_inline then
      inline[2], inline[3], inline[4], inline[5], inline[6] = ttl, time, tag, previous_time, previous_tag
      inline[7], inline[8], inline[9], inline[10] = body, content_type, event, deflate == '1' and 1 or 0
    else
      payload = { 'msgkey', time, tag, key }
    end
    if n == 1 then
      first, first_time, first_tag = id, time, tag
      if state[2] ~= limit_text then
        payload = { 'max_msgs+' .. payload[1], limit, unpack(payload, 2) }
      end
    end
    local announcement
    if is_linked then
      announcement = pack(payload, Common.database)
    else
      -- C nchan has to be told 0:0 for a message that is gone, so the true link follows.
      local link_time, link_tag = 0, 0
      if previous or origin then
        link_time, link_tag = Common.split(previous or origin)
      end
      announcement = pack(payload, Common.database, link_time, link_tag, not previous)
    end
    call(Common.announce, topic, labels and is_inline and announcement .. pack(labels) or announcement)
    before_last, previous, previous_time, previous_tag = previous, id, time, tag
  end

  -- Pruning and the channel's life need looking after once a second, and when the timeout changes.
  if tended_ttl ~= ttl_text then
    tended_ttl, tended = ttl_text, clock[1] .. ' ' .. ttl_text
  end
  local is_due = state[7] ~= tended
  if is_due then
    additions = additions or {}
    additions[#additions + 1] = K
    additions[#additions + 1] = ''
  end
  if before_last and not (is_due or by_key or is_new_master) and first_tag ~= 0 and time == first_time and state[2] == limit_text then
    call('HSET', K, 'current_message', previous, 'prev_message', before_last)
  else
    call('HSET', K, 'current_message', previous,
      optional('time', (is_new_master or first_tag == 0 or time ~= first_time) and time_text,
        optional('prev_message', before_last,
          optional('tended', is_due and tended,
            optional('announced_by_key', is_fetched and clock[1],
              optional('max_stored_messages', state[2] ~= limit_text and limit_text,
                optional('master', is_new_master and note_takeover(state[8], state[1], first))))))))
  end
  if is_first_key ~= nil and state[11] ~= clock[1] then
    call('HSET', K, 'keyed', clock[1])
  end
  if is_final then
    call('HSET', K, 'final', string.format('%d', now + ttl))
  end

  ---@type integer
  local length = stored > 0 and call('LPUSH', list, unpack(ids, 1, stored)) or call('LLEN', list)
  local is_new_list, is_pruned = length == stored, false
  -- Expiry works from the old end: behind a message that is still there, nothing is pruned.
  if length == limit + 1 then
    is_pruned = discard(prefix .. call('RPOP', list), lingers)
  elseif length > limit then
    for _, id in ipairs(call('RPOP', list, length - limit)) do
      is_pruned = discard(prefix .. id, lingers)
    end
  end
  if is_due and not is_pruned then
    local kept = math.min(length, limit)
    length = length - kept + Common.prune(K, kept, stored)
  end

  -- The margin spares a busy channel three commands a second.
  if is_due or is_new_list or is_first_key then
    local needed = ttl + 1 + ((state[11] or is_first_key ~= nil) and Channel.LONGEST_IDLE_FEED or 0)
    local lifetime = needed + math.min(math.floor(ttl / 60), 60)
    ---@type integer|false
    local left = (state[1] or state[3] or state[4] or state[9]) and call('TTL', K)
    if not left then
      -- The channel is new, and has no counts.
      call('EXPIRE', K, lifetime)
      call('EXPIRE', list, lifetime)
    elseif left <= needed then
      Common.expire(K, lifetime)
    elseif is_new_list then
      call('EXPIRE', list, left)
    end
  end

  local clients = is_due and Common.forget_dead_workers(K, state[3]) or state[3]
  local subscribers = Common.subscribers(K, clients, state[4])
  return math.min(length - stored + 1, limit), subscribers, Batch.numbers[state[5] or '0'], first_time, first_tag
end

local reply = Batch.each_run(4, publish, clock)
if additions then
  add_to_recent(additions)
end
return reply

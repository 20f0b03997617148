-- Where a channel's chain of messages begins and ends, for the scripts that come after this.
--
-- Each message links to the one before. The first links to the channel's origin, an id that no
-- message has. A channel that is lost and begun again gets another origin, which shows the loss.

-- How long Redis remembers a delete or a loss, for servers that were not listening.
local MEMORY = '60'
-- How long a message outside the buffer stays, for servers that still have to fetch it.
local GRACE = 5
-- C nchan reads tags as 16 signed bits.
local LAST_TAG = 32767
-- The clock allows this tag at the start of a second, and one more after each tick of microseconds.
local HIGH_TAG, TICK = 24576, 128

local Channel = {}

--- The seconds for which a feed can outlast its channel's last message and last client: over twice
--- `IDLE_CHECK` in feed.rs. If a channel with idempotency keys expired first, they would look lost.
Channel.LONGEST_IDLE_FEED = 12

--- The highest id that a publish can have been given by this time of day.
--- `high_id` in `session/mod.rs` is the same.
---@param time integer
---@param microseconds string
---@return integer time, integer tag
function Channel.high_id(time, microseconds)
  return time, HIGH_TAG + math.floor((tonumber(microseconds) or 0) / TICK)
end

---@param time integer
---@param tag integer
---@return string
function Channel.id(time, tag)
  return string.format('%d:%d', time, tag)
end

--- Below, at or above 0 as the first id is before, at or after the second.
---@param first string|false|nil
---@param second string|false|nil
---@return integer
function Channel.compare(first, second)
  local first_time, first_tag = Common.split(first)
  local second_time, second_tag = Common.split(second)
  return first_time ~= second_time and first_time - second_time or first_tag - second_tag
end

--- How many of the buffer's ids are above `id`.
---@param list string
---@param id string
---@return integer
function Channel.count_newer(list, id)
  if Channel.compare(call('LINDEX', list, '0'), id) <= 0 then
    return 0
  end
  ---@type integer, integer
  local low, high = 1, call('LLEN', list)
  while low < high do
    local middle = math.floor((low + high) / 2)
    if Channel.compare(call('LINDEX', list, middle), id) > 0 then
      low = middle + 1
    else
      high = middle
    end
  end
  return low
end

--- Whether the value of `K:deleted` is still the channel's last id. A later message puts 0 before it.
---@param tombstone string|false
---@return boolean
function Channel.ends_at(tombstone)
  return string.find(tombstone or '', '^[1-9]%d*:') ~= nil
end

--- Gives an origin to a channel that has neither that nor a message. It lies in the second before,
--- unless the channel may have had messages in this one: a multiplexed id can name just a second.
---@param K string
---@param recent_key string the hash of recent publishes; see publish.lua
---@return string origin
function Channel.begin(K, recent_key)
  ---@type string
  local origin = call('GET', K .. ':deleted')
  if not Channel.ends_at(origin) then
    ---@type string[], (string|false)[]
    local clock, recent = call('TIME'), call('HMGET', recent_key, 'second', 'unsure', K)
    local now = tonumber(clock[1]) or 1
    local may_be_lost = (recent[1] == clock[1] and recent[3]) or now <= (tonumber(recent[2]) or 0)
        or (not recent[1] and Common.may_have_lost_keys())
    local _, tag = Channel.high_id(now, clock[2])
    -- In this second it stays below the high tags, one of which a lost message may just have had.
    origin = may_be_lost and Channel.id(now, tag - 8192) or Channel.id(now - 1, tag)
  end
  call('HSET', K, 'origin', origin)
  return origin
end

--- Has the servers fetch, and so find the field `lost`.
---@param K string
local function announce_loss(K)
  -- C nchan and version 0.1 drop a message with the id 0:0 as stale, and log any kind that they do not know.
  call(Common.announce, K .. ':pubsub', pack({ 'msg', 1, 0, 0, 0, 0, '', '', '', 0 }, Common.database))
end

--- Ends the channel's chain at `id`, with a gap after it. That is for those who have had all messages too,
--- since idempotency keys are lost. The next message skips ids as under a new master: later ones may be lost.
---@param K string
---@param id string
---@param master string|false the field of that name
local function break_off(K, id, master)
  master = '--------' .. string.sub(master or '', 9)
  call('HSET', K, 'current_message', id, 'master', master, 'lost', id, 'lost_noticed', id)
  announce_loss(K)
end

--- For a channel whose earlier idempotency keys Redis cannot vouch for: makes it known if it had any.
---@param K string
---@param since integer the first second whose keys still count
function Channel.check_for_lost_keys(K, since)
  ---@type (string|false)[]
  local state = call('HMGET', K, 'current_message', 'master', 'lost', 'keyed')
  local last = state[1]
  if last and last ~= state[3] and (tonumber(state[4]) or 0) >= since then
    break_off(K, last, state[2])
  end
end

--- Makes it known if Redis lacks the message `id`, which an earlier master had.
---@param K string
---@param id string
---@param acceptor string? the name of the master that gave the id, if that is known
---@return boolean is_lost
function Channel.check_for_loss(K, id, acceptor)
  ---@type (string|false)[]
  local state = call('HMGET', K, 'current_message', 'master', 'lost')
  -- Whether later messages were already linked past it.
  local is_bypassed = false
  for before, after in string.gmatch(state[2] or '', ' (%S+) (%S+)') do
    is_bypassed = is_bypassed or (Channel.compare(before, id) < 0 and Channel.compare(id, after) < 0)
  end
  -- A master that is back, with nothing of the one in between, has noted no change.
  local name, since = string.match(state[2] or '', '^(%x+) %S+ (%S+)')
  if acceptor and name and name ~= acceptor and Channel.compare(since, id) <= 0 then
    is_bypassed = true
  end
  if Channel.compare(call('GET', K .. ':deleted'), id) >= 0 then
    return false
  elseif Channel.compare(state[1], id) < 0 then
    if not state[1] then
      -- Later messages may be lost too, from workers that have left or no longer remember them.
      ---@type string[]
      local clock = call('TIME')
      local now = Channel.id(Channel.high_id(tonumber(clock[1]) or 0, clock[2]))
      call('HSET', K, 'emptied', Channel.compare(now, id) > 0 and now or id)
    end
    break_off(K, id, state[2])
    if call('TTL', K) < 0 then
      call('EXPIRE', K, MEMORY)
    end
  elseif is_bypassed and Channel.compare(state[3], id) < 0 then
    call('HSET', K, 'lost', id, 'lost_noticed', state[1])
    announce_loss(K)
  else
    return is_bypassed
  end
  return true
end


-- Records how many clients one worker has on a channel. Running it twice changes nothing.
-- ARGV[4] on: K, the worker, its clients, whether those are counted, when one last joined (or 0),
-- the seconds to keep the channel for, the seconds to keep it once it is empty and unused, and the
-- key of recent publishes.

local K, worker, clients, seen = ARGV[4], ARGV[5], tonumber(ARGV[6]), ARGV[8]
local counts, marker = K .. ':subscriber_counts', 'attached:' .. worker

---@type integer
local left = call('TTL', K)
-- A client that has come and gone makes a channel, but does not bring a deleted one back.
if clients == 0 and left == -2 and (seen == '0' or call('EXISTS', K .. ':deleted') == 1) then
  return 0
end

-- C nchan shortens the life of a channel that no server is attached to.
local change = clients > 0 and call('HSETNX', K, marker, '1') or 0 - call('HDEL', K, marker)
if left == -2 or (change == 1 and call('HEXISTS', K, 'current_message') + call('HEXISTS', K, 'origin') == 0) then
  Channel.begin(K, ARGV[11])
end
---@type integer
local servers = call('HINCRBY', K, 'subscribers', change)

if ARGV[7] == '1' then
  if clients > 0 then
    call('HSET', counts, worker, ARGV[6])
  else
    call('HDEL', counts, worker)
  end
  local total = 0
  for _, count in ipairs(call('HVALS', counts)) do
    total = total + math.max(tonumber(count) or 0, 0)
  end
  call('HSET', K, 'fake_subscribers', total)
  if seen ~= '0' then
    call('HSET', K, 'last_seen_fake_subscriber', seen)
  end
end

if clients > 0 then
  left = math.max(left, tonumber(ARGV[9]) or 0)
elseif left < 0 or (servers <= 0 and call('EXISTS', K .. ':messages') == 0) then
  -- The last id has to outlive its second, or the next message would repeat it.
  local last_time = Common.split(call('HGET', K, 'current_message'))
  left = math.max(tonumber(ARGV[10]) or 0, last_time + 2 - tonumber(call('TIME')[1]))
end
if left < Channel.LONGEST_IDLE_FEED and call('HEXISTS', K, 'keyed') == 1 then
  left = Channel.LONGEST_IDLE_FEED
end
Common.expire(K, left)
return 0

-- Deletes a channel, and reports its state from before.
-- ARGV[4] on: K, its name in the alert, the key of recent publishes, and in backup mode its last id.

local K, last_here = ARGV[4], ARGV[7]
local info = Common.info(K)
---@type (string|false)[]
local state = call('HMGET', K, 'current_message', 'origin', 'announced_by_key')
-- Other servers may still have to fetch a large message.
local is_awaited = math.abs(tonumber(call('TIME')[1]) - (tonumber(state[3]) or 0)) < GRACE
for _, id in ipairs(call('LRANGE', K .. ':messages', '0', '-1')) do
  if is_awaited then
    call('EXPIRE', K .. ':msg:' .. id, GRACE)
  else
    call('DEL', K .. ':msg:' .. id)
  end
end
call('DEL', K)
call('DEL', K .. ':messages')
call('DEL', K .. ':subscriber_counts')
call('DEL', K .. ':keys')
call('DEL', K .. ':digests')
call('DEL', K .. ':final')

-- The next message's id follows the tombstone, which differs for each delete.
local tombstone = Channel.compare(last_here, state[1]) > 0 and last_here or state[1]
if tombstone then
  if call('HEXISTS', ARGV[6], K) == 1 then
    call('HSET', ARGV[6], K, tombstone)
  end
elseif state[2] then
  local time, tag = Common.split(state[2])
  tombstone = Channel.id(time, tag + 1)
end
if tombstone then
  call('SET', K .. ':deleted', tombstone, 'EX', MEMORY)
elseif info ~= '' then
  call('SET', K .. ':deleted', '0:0', 'EX', MEMORY, 'NX')
end
local alert = { 'alert', 'delete channel', ARGV[5] }
call(Common.announce, K .. ':pubsub', pack(alert, Common.database, Common.split(tombstone)))
return info

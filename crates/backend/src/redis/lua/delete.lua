-- Deletes the channel ARGV[3], whose name in the alert is ARGV[4], and reports its state from before.

-- How long a server that was not listening can still learn of it.
local MEMORY = '60'

local K = ARGV[3]
local info = Common.info(K)
---@type string|false
local last = call('HGET', K, 'current_message')
for _, id in ipairs(call('LRANGE', K .. ':messages', '0', '-1')) do
  call('DEL', K .. ':msg:' .. id)
end
call('DEL', K)
call('DEL', K .. ':messages')
call('DEL', K .. ':subscriber_counts')
-- The next message's id follows this one. An earlier life's id stays if this life had none.
if last then
  call('SET', K .. ':deleted', last, 'EX', MEMORY)
elseif info ~= '' then
  call('SET', K .. ':deleted', '0:0', 'EX', MEMORY, 'NX')
end
call(Common.announce, K .. ':pubsub', pack({ 'alert', 'delete channel', ARGV[4] }))
return info

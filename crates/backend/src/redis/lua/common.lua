-- Comes before every script. K is a channel's key; docs/redis.md describes what is stored under it.
-- Every command names one key: a node that is importing a slot refuses those that name several.

local call = redis.call
local pack = cmsgpack.pack
local ARGV, tonumber = ARGV, tonumber

local Common = {}

--- PUBLISH or SPUBLISH.
---@type string
Common.announce = ARGV[1]
--- Pub/sub reaches all databases, so this number follows each announcement.
Common.database = tonumber(ARGV[3]) or 0

---@param id string|false|nil
---@return integer time, integer tag `0, 0` if there is no id
function Common.split(id)
  local time, tag = string.match(id or '', '^(%d+):(%d+)$')
  return tonumber(time) or 0, tonumber(tag) or 0
end

--- Whether a section of INFO has this sign, or is refused.
---@param section string
---@param sign string
---@return boolean
local function may_show(section, sign)
  local text = redis.pcall('INFO', section)
  return type(text) ~= 'string' or string.find(text, sign) ~= nil
end

--- Whether Redis has ever been flushed or evicted a key, or will not say.
---@return boolean
function Common.may_have_dropped_keys()
  return may_show('stats', 'evicted_keys:[1-9]') or may_show('commandstats', 'cmdstat_flush')
end

--- The replication id of a server that has been promoted, "?" if it will not say, and otherwise empty.
---@return string
function Common.history()
  local text = redis.pcall('INFO', 'replication')
  if type(text) ~= 'string' then
    return '?'
  end
  return string.find(text, 'second_repl_offset:%d') and string.match(text, 'master_replid:(%x+)') or ''
end

---@return boolean
function Common.may_have_lost_keys()
  return Common.may_have_dropped_keys() or Common.history() ~= ''
end

--- Tells this process from others without any command: the system puts each one's heap at a random
--- address. SCRIPT FLUSH may change it too.
---@return string
function Common.process_name()
  return string.sub(redis.sha1hex(tostring(redis.pcall)), 1, 8)
end

--- Only a write shows that. A master that takes no writes at present is no replica.
---@param K string
---@return boolean
function Common.is_replica(K)
  local reply = redis.pcall('DEL', K .. ':none')
  return type(reply) == 'table' and string.find(reply.err, 'READONLY') ~= nil
end

--- Fails on a replica, which a sender may still take for the master.
---@param K string
function Common.require_master(K)
  if Common.is_replica(K) then
    call('DEL', K .. ':none')
  end
end

--- Gives the channel's keys the same time to live.
---@param K string
---@param seconds integer
function Common.expire(K, seconds)
  local text = tostring(seconds)
  call('EXPIRE', K, text)
  call('EXPIRE', K .. ':messages', text)
  call('EXPIRE', K .. ':subscriber_counts', text)
end

--- Drops expired messages from the old end of the buffer.
---@param K string
---@param length integer the buffer's length
---@param fresh integer how many of the newest are known to be there
---@return integer length
function Common.prune(K, length, fresh)
  local list = K .. ':messages'
  while length > fresh and call('EXISTS', K .. ':msg:' .. call('LINDEX', list, '-1')) == 0 do
    call('RPOP', list)
    length = length - 1
  end
  return length
end

--- Takes the clients of workers that no longer listen out of the channel's count. A worker that is
--- alive reports again on its next connection. C nchan's do not, and have no marker, so they stay.
---@param K string
---@param clients string|false the field `fake_subscribers`
---@return string|false clients what that field is afterwards
function Common.forget_dead_workers(K, clients)
  if ARGV[2] ~= '0' or (tonumber(clients or 0) or 0) <= 0 then
    return clients
  end
  local counts = K .. ':subscriber_counts'
  ---@type string[]
  local fields = call('HGETALL', counts)
  for i = 1, #fields, 2 do
    -- An ACL may forbid the question.
    local listeners = redis.pcall('PUBSUB', 'NUMSUB', fields[i])[2]
    if listeners == 0 and call('HDEL', K, 'attached:' .. fields[i]) == 1 then
      call('HDEL', counts, fields[i])
      call('HINCRBY', K, 'subscribers', -1)
      clients = tostring(call('HINCRBY', K, 'fake_subscribers', 0 - (tonumber(fields[i + 1]) or 0)))
    end
  end
  return clients
end

--- The channel's clients on all servers. An accurate count leaves out workers that are gone.
---@param K string
---@param clients string|false the field `fake_subscribers`
---@param servers string|false the field `subscribers`
---@return integer
function Common.subscribers(K, clients, servers)
  if ARGV[2] == '0' then
    return tonumber(clients or servers or 0) or 0
  end
  local counts, total = K .. ':subscriber_counts', 0
  ---@type string[]
  local fields = call('HGETALL', counts)
  for i = 1, #fields, 2 do
    local count = tonumber(fields[i + 1]) or 0
    if count > 0 and call('PUBSUB', 'NUMSUB', fields[i])[2] > 0 then
      total = total + count
    else
      call('HDEL', counts, fields[i])
    end
  end
  return total
end

--- Messages, subscribers, when one was last seen, and the last id. Empty if there is no channel.
---@param K string
---@return string
function Common.info(K)
  if call('EXISTS', K) == 0 then
    return ''
  end
  local state = call('HMGET', K, 'fake_subscribers', 'subscribers', 'last_seen_fake_subscriber', 'current_message')
  local length = Common.prune(K, call('LLEN', K .. ':messages'), 0)
  local clients = Common.forget_dead_workers(K, state[1])
  return pack(length, Common.subscribers(K, clients, state[2]), tonumber(state[3]) or 0, Common.split(state[4]))
end


-- Comes before every script. K is a channel's key; docs/redis.md describes what is stored under it.
-- Every command names one key: a node that is importing a slot refuses those that name several.

local call = redis.call
local pack = cmsgpack.pack
local ARGV, tonumber = ARGV, tonumber

local Common = {}

--- PUBLISH or SPUBLISH.
---@type string
Common.announce = ARGV[1]

---@param id string|false|nil
---@return integer time, integer tag `0, 0` if there is no id
function Common.split(id)
  local time, tag = string.match(id or '', '^(%d+):(%d+)$')
  return tonumber(time) or 0, tonumber(tag) or 0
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
  return pack(length, Common.subscribers(K, state[1], state[2]), tonumber(state[3]) or 0, Common.split(state[4]))
end

--- Publishes a batch, at most once.
---
--- ARGV[3] is the key of its receipt, or empty, and ARGV[4] its number. From ARGV[7] on come runs:
--- K, count, buffer length, timeout, then body, content type, event and deflate flag of each message.
--- A run that fails leaves the others alone. The reply is one array: for each run an error text, or
--- else an empty one and the five numbers of `Common.info`.
---@param publish fun(at: integer, count: integer): integer, integer, integer, integer, integer takes the run at ARGV[at]
---@return string
function Common.each_run(publish)
  local receipt, number = ARGV[3], ARGV[4]
  ---@type string|false
  local last = receipt ~= '' and call('GET', receipt)
  if last then
    local last_number, reply = string.match(last, '^(%d+) (.*)$')
    -- Either this is a retry, or it was held up in the network and its sender has moved on.
    if tonumber(last_number) >= tonumber(number) then
      return reply
    end
  end
  local replies, n, at = {}, 0, 7
  while ARGV[at] do
    local count = tonumber(ARGV[at + 1]) or 0
    local ok, result, subscribers, seen, time, tag = pcall(publish, at, count)
    if ok then
      replies[n + 1], replies[n + 2], replies[n + 3] = '', result, subscribers
      replies[n + 4], replies[n + 5], replies[n + 6] = seen, time, tag
      n = n + 6
    else
      ---@cast result any
      n = n + 1
      replies[n] = type(result) == 'table' and result.err or tostring(result)
    end
    at = at + 4 + 4 * count
  end
  local reply = pack(replies)
  if receipt ~= '' then
    call('SET', receipt, number .. ' ' .. reply, 'EX', '60')
  end
  return reply
end


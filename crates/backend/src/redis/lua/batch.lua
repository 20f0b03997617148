-- Runs a batch of publishes at most once, for the scripts that come after this.
--
-- ARGV[4] is the key of the sender's receipt, or empty, and ARGV[5] the batch's number. ARGV[6] is
-- empty, unless an earlier attempt got no answer from this master ("here") or from another.
-- ARGV[7] to ARGV[11] are as in publish.lua. Then come runs of messages for one channel: K, their
-- count, the buffer length and the timeout, then the fields of each message. A message that has an
-- idempotency key or is final is a run of its own, after three more arguments: an empty one, the
-- key's digests as in once.lua or nothing, and whether it is final.

local Batch = {}

--- Counts, lengths and timeouts repeat from run to run, and looking one up is faster than parsing it.
---@type table<string, integer>
Batch.numbers = setmetatable({}, {
  __index = function(numbers, text)
    numbers[text] = tonumber(text) or 0
    return numbers[text]
  end
})

--- A message's fourth field: "1" or "0" for whether to deflate it, and then its labels, if it has any.
---@param field string
---@return string deflate, string|false labels
function Batch.options(field)
  if #field == 1 then
    return field, false
  end
  return string.sub(field, 1, 1), string.sub(field, 2)
end

--- A run's buffer length. With "+" before it, a channel that has a greater one keeps that.
---@param text string
---@param current string|false the channel's field `max_stored_messages`
---@return integer length, string text
function Batch.buffer_length(text, current)
  if text ~= current and string.byte(text) == 43 then
    text = string.sub(text, 2)
    text = current and Batch.numbers[current] > Batch.numbers[text] and current or text
  end
  return Batch.numbers[text], text
end

--- A run that fails leaves the others alone. The reply is one array: for each run an error text, or
--- else an empty one or REPEATED, and the five numbers of `Common.info`.
---@param fields integer how many arguments a message has
---@param publish fun(at: integer, count: integer, is_final: boolean, is_first_key: boolean?): integer, integer, integer, integer, integer
---@param clock string[]? the reply of TIME, if messages can have keys
---@return string
function Batch.each_run(fields, publish, clock)
  local receipt, number, attempted = ARGV[4], ARGV[5], ARGV[6]
  ---@type string|false
  local last = receipt ~= '' and call('GET', receipt)
  if last then
    local last_number, reply = string.match(last, '^(%d+) (.*)$')
    -- Either this is a retry, or it was held up in the network and its sender has moved on.
    if tonumber(last_number) >= tonumber(number) then
      return reply
    end
  end
  -- If the receipt may have been lost, subscribers may have had these messages already.
  local is_in_doubt = attempted ~= '' and (attempted ~= 'here' or (not last and Common.may_have_lost_keys()))
  local replies, n, at = {}, 0, 12
  local digest, is_final = '', false
  ---@param is_first_key boolean? nil without a key
  ---@return integer, integer, integer, integer, integer
  local function store(is_first_key)
    if is_in_doubt then
      error('INDOUBT', 0)
    end
    return publish(at, Batch.numbers[ARGV[at + 1]], is_final, is_first_key)
  end
  ---@return string status, integer, integer, integer, integer, integer
  local function run()
    if digest == '' then
      return '', store()
    end
    return Once.publish(ARGV[at], digest, assert(clock), store)
  end
  while ARGV[at] do
    digest, is_final = '', false
    if ARGV[at] == '' then
      digest, is_final, at = ARGV[at + 1], ARGV[at + 2] == '1', at + 3
    end
    local count = Batch.numbers[ARGV[at + 1]]
    ---@type boolean, any, integer, integer, integer, integer, integer
    local ok, status, messages, subscribers, seen, time, tag = pcall(run)
    if ok then
      replies[n + 1], replies[n + 2], replies[n + 3] = status, messages, subscribers
      replies[n + 4], replies[n + 5], replies[n + 6] = seen, time, tag
      n = n + 6
    else
      n = n + 1
      replies[n] = type(status) == 'table' and status.err or tostring(status)
    end
    at = at + 4 + fields * count
  end
  local reply = pack(replies)
  if receipt ~= '' then
    call('SET', receipt, number .. ' ' .. reply, 'EX', '60')
  end
  return reply
end


-- Keeps a shard's list of the workers that may publish to it. See publishers.rs.
--
-- A new master begins a term, in which each worker on the list has to confirm that it has reported
-- what was lost of its publishes. If one fails to, any channel may have lost messages until then.
--
-- ARGV[4] on: the key, the worker, its step, the number of this renewal, the name of this master, the
-- names of the other shards' masters, and the last second of a loss that the worker knows of. Then
-- what its last renewal was answered, if that was on a master that has been replaced since: its
-- number, the list's id, the list's size, and whether that master was itself new.
-- The reply is whether the worker is on the list, whether confirmations are awaited, the last second
-- in which messages may have been lost untold, the list's id, and its size.

-- In milliseconds: how long workers have to confirm, and how long is left once that cannot help. A
-- loss is dated to the second before, so that all ids up to it are in Redis by then.
local PATIENCE, SHORTEST_WAIT = 3000, 1000
-- Also in milliseconds. A machine that loses power closes no connection.
local PRUNING_INTERVAL, LONGEST_SILENCE = 5000, 15000
local LONGEST_MESSAGE_TIMEOUT = 365 * 86400

---@param text string|false|nil
---@return integer
local function number(text)
  return math.floor(tonumber(text or 0) or 0)
end

local key, worker, step, master = ARGV[4], ARGV[5], ARGV[6], ARGV[8]
local former_renewal, former_id, former_size, was_new = ARGV[11], ARGV[12], ARGV[13], ARGV[14] == '1'
---@type string[]
local clock = call('TIME')
local now = number(clock[1]) * 1000 + math.floor(number(clock[2]) / 1000)
Common.require_master(key)

---@type (string|false)[]
local state = call('HMGET', key, 'master', 'id', 'term', 'size', 'awaited', 'deadline', 'lost', 'pruned', 'returned',
  worker)
local lost = math.max(number(state[7]), number(ARGV[10]))
if state[1] and string.find(ARGV[9], state[1], 1, true) then
  -- The list has come here with its slot, and is another shard's.
  call('DEL', key)
  state = {}
end
local id, term, size = state[2] or string.format('%s%.0f', master, now), number(state[3]), number(state[4])
local awaited, deadline, pruned, returned = number(state[5]), number(state[6]), number(state[8]), number(state[9])
local own_term, own_renewal = string.match(state[10] or '', '^(%d+) (%d+)')

--- Waits for this many confirmations. A wait that is under way is not made longer.
---@param count integer
local function await(count)
  awaited, deadline = count, deadline > 0 and deadline or now + PATIENCE
end

--- No confirmations can rule out a loss. With none to count, only the deadline ends the wait.
local function give_up()
  awaited, deadline = -1, math.min(deadline > 0 and deadline or math.huge, now + SHORTEST_WAIT)
end

if state[1] and state[1] ~= master then
  -- An empty list may be from before any worker had started. One that was being rebuilt lacks some.
  local is_incomplete = size == 0 or awaited < 0 or (awaited > 0 and returned > 0)
  term, deadline, returned = term + 1, 0, 0
  await(size)
  if is_incomplete then
    give_up()
  end
end

local is_confirmed = own_term and number(own_term) == term
local is_listed = step ~= 'wait' or is_confirmed or false
if is_listed and not is_confirmed then
  if former_id and former_id ~= id and term == 0 then
    -- This master began without the list. Only their number is known of the workers that were on it.
    returned = returned + 1
    if was_new then
      give_up()
    elseif awaited >= 0 then
      await(math.max(awaited - 1, number(former_size) - returned, 0))
    end
  elseif former_id and (former_id ~= id or number(own_renewal) < number(former_renewal)) then
    -- Redis has lost a renewal, and perhaps all that another worker did. One that comes after the
    -- deadline may have been pruned instead, and then a loss has been assumed already.
    if deadline > 0 or own_term or lost * 1000 + LONGEST_SILENCE < pruned then
      give_up()
    end
  elseif own_term and awaited > 0 then
    awaited = awaited - 1
  end
  if step == 'unsure' then
    give_up()
  end
end

if deadline > 0 and (awaited == 0 or now >= deadline) then
  -- The former master's clock may have been ahead.
  lost = awaited == 0 and lost or math.max(number(clock[1]) - 1, math.floor(pruned / 1000), lost + 1)
  awaited, deadline = 0, 0
end

--- Whoever is taken off the list here is still on it in any copy of Redis that lacks its publishes.
local function prune()
  ---@type string[]
  local fields = call('HGETALL', key)
  for i = 1, #fields, 2 do
    local other, renewed = fields[i], string.match(fields[i + 1], '^%d+ %d+ (%d+)$')
    -- An ACL may forbid the question.
    if renewed and other ~= worker
        and (number(renewed) + LONGEST_SILENCE < now or redis.pcall('PUBSUB', 'NUMSUB', other)[2] == 0) then
      size = size - call('HDEL', key, other)
    end
  end
  pruned = now
end

local function store()
  if step == 'leave' then
    size = size - call('HDEL', key, worker)
  elseif is_listed then
    size = size + call('HSET', key, worker, string.format('%d %s %.0f', term, ARGV[7], now))
  end
  if deadline == 0 and (not own_term or math.abs(now - pruned) >= PRUNING_INTERVAL) then
    prune()
  end
  call('HSET', key, 'master', master, 'id', id, 'term', term, 'size', size, 'awaited', awaited, 'returned', returned,
    'deadline', string.format('%.0f', deadline), 'lost', lost, 'pruned', string.format('%.0f', pruned))
  call('EXPIRE', key, LONGEST_MESSAGE_TIMEOUT)
end

-- A master that takes no writes at present can still serve subscribers.
is_listed = pcall(store) and is_listed
local is_pending = deadline > 0 or (former_id and not is_listed)
return { is_listed and 1 or 0, is_pending and 1 or 0, lost, id, size }

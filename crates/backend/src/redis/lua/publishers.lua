-- Keeps a shard's list of the workers that may publish to it. See publishers.rs.
--
-- A new master begins a term, in which each worker on the list has to confirm that it has reported
-- what was lost of its publishes. If one fails to, any channel may have lost messages until then.
--
-- ARGV[4] on: the key, the worker, its step, the number of this renewal, the name of this master, the
-- names of the other shards' masters, the two seconds of the reply as far as the worker knows them,
-- whether it has only just started, and whether it comes from a list that resharding has ended. If its
-- last renewal was on a master that has been replaced since, there follow its number, that of the one
-- before, and the list's size and stamp at the time.
--
-- The reply is whether the script could write, whether the worker's step counts, whether it has left,
-- whether confirmations are awaited, the last second in which this shard may have lost messages untold,
-- the same for lists that resharding has ended, the list's size, and its stamp: the term and when it was
-- last pruned.

-- In milliseconds: how long workers have to confirm, and how long is left once that cannot help. A
-- loss is dated to the second before, so that all ids up to it are in Redis by then.
local PATIENCE, SHORTEST_WAIT = 3000, 1000
-- Also in milliseconds. A machine that loses power closes no connection.
local PRUNING_INTERVAL, LONGEST_SILENCE = 5000, 15000
-- By then every worker has read the slot map and renewed, and so is on a list that has begun anew.
local REFILLING = 10000
local LONGEST_MESSAGE_TIMEOUT = 365 * 86400

---@param text string|false|nil
---@return integer
local function number(text)
  return math.floor(tonumber(text or 0) or 0)
end

local key, worker, step, master, is_starting = ARGV[4], ARGV[5], ARGV[6], ARGV[8], ARGV[12] == '1'
local has_resharded, is_returning = ARGV[13] == '1', ARGV[14] ~= nil
local last_renewal, earlier_renewal, former_size = number(ARGV[14]), number(ARGV[15]), number(ARGV[16])
---@type string[]
local clock = call('TIME')
local now = number(clock[1]) * 1000 + math.floor(number(clock[2]) / 1000)
Common.require_master(key)

---@type (string|false)[]
local state = call('HMGET', key, 'master', 'term', 'size', 'awaited', 'deadline', 'pruned', 'lost', 'lost_in_term',
  'lost_elsewhere', worker, 'former_stamp', 'history', 'process', 'whole_from')
local lost = math.max(number(state[7]), number(ARGV[10]))
local lost_elsewhere = math.max(number(state[9]), number(ARGV[11]))
if state[1] and string.find(ARGV[9], state[1], 1, true) then
  -- The list has come here with its slot, and is another shard's.
  call('DEL', key)
  state, lost, lost_elsewhere, has_resharded = {}, 0, math.max(lost, lost_elsewhere), true
end
-- A list that begins anew must not share its terms with one that Redis has lost.
local term = state[2] and number(state[2]) or now % 1000000000 + 1
local size, awaited = number(state[3]), number(state[4])
local deadline, pruned = math.min(number(state[5]), now + PATIENCE), number(state[6])
local lost_in_term = number(state[8])
-- After a reshard, a flush or an eviction, workers go on publishing before they are on the new list.
local is_refilling = has_resharded or (not state[1] and Common.may_have_dropped_keys())
local whole_from = is_refilling and now + REFILLING or number(state[14])
---@return string
local function stamp()
  return string.format('%d %.0f', term, pruned)
end
local former_stamp = state[11] or ''
local own_term, own_renewal = string.match(state[10] or '', '^(%d+) (%d+)')

--- No confirmations can rule out a loss. With none to count, only the deadline ends the wait.
local function give_up()
  awaited, deadline = -1, math.min(deadline > 0 and deadline or math.huge, now + SHORTEST_WAIT)
end

-- A server that is promoted for the second time has its old name, but a new history.
local history = Common.history()
-- Workers that are refused INFO, or can find no name, have another for the same server.
local process = Common.process_name()
-- It is another server once the name that such workers have for it changes.
local alias_field, alias = master == 'nameless' and 'as nameless' or history == '?' and 'as described' or 'as named',
    master .. history
local is_alias = state[13] == process and (call('HGET', key, alias_field) or alias) == alias
    and (history == '?' or state[12] == '?' or (master == 'nameless') ~= (state[1] == 'nameless'))

if state[1] and (state[1] ~= master or state[12] ~= history) and not is_alias then
  -- An empty list may be from before any worker had started.
  local is_incomplete = size == 0 or awaited < 0 or whole_from > 0
  former_stamp = stamp()
  term, awaited, deadline = term + 1, size, now + PATIENCE
  if is_incomplete then
    give_up()
  end
elseif not state[1] and is_starting and history ~= '' then
  give_up()
end

local is_confirmed = number(own_term) == term
local is_listed = step ~= 'wait' or is_confirmed
if is_listed and not is_confirmed then
  -- A planned failover can miss the last renewal. That matters if it had shown a further worker.
  local needed_renewal = former_size > size and last_renewal or earlier_renewal
  -- If Redis has lost renewals, it may have lost all that some other worker did.
  local lacks_renewals = is_returning and number(own_renewal) < needed_renewal
  -- Unless the former master pruned the list after them, and took this worker for dead.
  local seen_term, seen_pruned = string.match(ARGV[17] or '', '^(%d+) (%d+)$')
  local last_term, last_pruned = string.match(former_stamp, '^(%d+) (%d+)$')
  local was_pruned = seen_term == last_term and number(last_pruned) > number(seen_pruned)
  local is_unsure = step == 'unsure' or (lacks_renewals and not was_pruned)
  if is_unsure and lost_in_term ~= term then
    give_up()
  elseif own_term and awaited > 0 then
    awaited = awaited - 1
  end
end

if deadline > 0 and awaited == 0 then
  deadline = 0
elseif deadline > 0 and now >= deadline then
  -- The former master's clock may have been ahead.
  lost = math.max(number(clock[1]) - 1, math.floor(pruned / 1000), lost + 1)
  awaited, deadline, lost_in_term = 0, 0, term
end

--- Calls `visit` with each worker on the list, and the time of its last renewal.
---@param visit fun(name: string, renewed: integer)
local function each_worker(visit)
  ---@type string[]
  local fields = call('HGETALL', key)
  for i = 1, #fields, 2 do
    local renewed = string.match(fields[i + 1], '^%d+ %d+ (%d+)$')
    if renewed then
      visit(fields[i], number(renewed))
    end
  end
end

--- Whoever is taken off the list here is still on it in any copy of Redis that lacks its publishes.
local function prune()
  each_worker(function(other, renewed)
    -- An ACL may forbid the question.
    if other ~= worker and (renewed + LONGEST_SILENCE < now or redis.pcall('PUBSUB', 'NUMSUB', other)[2] == 0) then
      size = size - call('HDEL', key, other)
    end
  end)
  pruned = now
end

--- Has all workers read the list now.
local function wake_workers()
  each_worker(function(name)
    redis.pcall('PUBLISH', name, '')
  end)
end

local has_left = step == 'leave' or (step == 'leave unless last' and size > (own_term and 1 or 0))

local function store()
  if has_left then
    size = size - call('HDEL', key, worker)
  elseif is_listed then
    size = size + call('HSET', key, worker, string.format('%d %s %.0f', term, ARGV[7], now))
  end
  if deadline == 0 and (not own_term or math.abs(now - pruned) >= PRUNING_INTERVAL) then
    prune()
  end
  call('HSET', key, 'master', master, 'term', term, 'size', size, 'awaited', awaited,
    'deadline', string.format('%.0f', deadline), 'pruned', string.format('%.0f', pruned),
    'lost', lost, 'lost_in_term', lost_in_term, 'lost_elsewhere', lost_elsewhere, 'former_stamp', former_stamp,
    'history', history, 'process', process, alias_field, alias,
    'whole_from', string.format('%.0f', now < whole_from and whole_from or 0))
  call('EXPIRE', key, LONGEST_MESSAGE_TIMEOUT)
  if deadline > 0 and (number(state[5]) == 0 or number(state[2]) ~= term) then
    wake_workers()
  end
end

-- A master that takes no writes at present can still serve subscribers.
local is_stored = pcall(store)
is_listed = is_stored and is_listed
local is_pending = deadline > 0 or (is_returning and not is_listed)
return {
  is_stored and 1 or 0, is_listed and 1 or 0, has_left and 1 or 0, is_pending and 1 or 0,
  lost, lost_elsewhere, size, stamp(),
}

-- Announces a batch of messages without storing them; see batch.lua.
-- A batch without a receipt is a fast publish, which counts no subscribers.

---@type string[]
local clock = call('TIME')
local now = tonumber(clock[1])
-- A server that hears another master than before may have missed what that one announced first.
local master = ARGV[7]
local is_master = false

---@param at integer
---@param count integer
---@param is_final boolean
---@param is_first_key boolean? nil without a key
---@return integer, integer, integer, integer, integer
local function announce(at, count, is_final, is_first_key)
  local K, ttl = ARGV[at], tonumber(ARGV[at + 3])
  local limit, limit_text = Batch.buffer_length(ARGV[at + 2], false)
  -- Only the servers know the channel's length, so they are told if a greater one is to stay.
  local keeps_longer = limit_text ~= ARGV[at + 2]
  if not is_master then
    -- A replica would announce the message, but only to its own listeners.
    Common.require_master(K)
    is_master = true
  end
  if call('EXISTS', K .. ':final') == 1 then
    error('ENDED', 0)
  elseif is_final then
    call('SET', K .. ':final', '1', 'EX', ARGV[at + 3])
  end
  local listeners = 0
  for i = at + 4, at + 4 * count, 4 do
    local deflate, labels = Batch.options(ARGV[i + 3])
    local payload = { 'max_msgs+msg', limit, ttl, now, 0, 0, 0, ARGV[i], ARGV[i + 1], ARGV[i + 2], tonumber(deflate) }
    local announcement = pack(payload, Common.database, labels or '', keeps_longer, master)
    listeners = call(Common.announce, K .. ':pubsub', is_first_key and announcement .. pack(true) or announcement)
  end
  if ARGV[4] == '' then
    return 0, listeners, 0, 0, 0
  end
  local state = call('HMGET', K, 'fake_subscribers', 'subscribers', 'last_seen_fake_subscriber')
  return 0, Common.subscribers(K, state[1], state[2]), tonumber(state[3]) or 0, 0, 0
end

return Batch.each_run(4, announce, clock)

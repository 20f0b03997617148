-- A second record of a channel's idempotency keys. Without it, a key that Redis has evicted would look new.
--
-- `K:digests` lists the hashes `K:digests:NAME`, which have the millisecond at which each key came. A
-- name is a period and a digest's last digit, so that no hash takes Redis long to free.

local Digests = {}

-- `IdempotencyKey::LIFETIME` is the same.
local KEY_LIFETIME = 300
-- KEY_LIFETIME + 2, so that the list outlasts its latest key, and 2 * KEY_LIFETIME + 1, so that a hash
-- outlasts the period after its own. As text they cost Redis no formatting; a test in script.rs checks them.
local LIST_LIFETIME, HASH_LIFETIME = '302', '601'

--- A time, in the forms that each key of a batch needs. Formatting costs Redis more than commands do.
---@param clock string[] the reply of TIME
---@return Moment
function Digests.moment(clock)
  local milliseconds = tonumber(clock[1]) * 1000 + tonumber(clock[2]) / 1000
  local period = math.floor(tonumber(clock[1]) / KEY_LIFETIME)
  return {
    milliseconds = milliseconds,
    text = string.format('%.3f', milliseconds),
    period = string.format('%d', period),
    periods = { string.format('%d:', period - 1), string.format('%d:', period), string.format('%d:', period + 1) },
  }
end

--- The list of hashes. It is empty if none counts any more, or if Redis may have had this key and lost it.
---@param K string
---@param digest string
---@param source string for a wildcard's copy, what the `*` stands for
---@param now Moment
---@return string list
function Digests.read(K, digest, source, now)
  ---@type string
  local list = call('GET', K .. ':digests') or ''
  local digit, has_any = string.sub(digest, -1), false
  for _, period in ipairs(now.periods) do
    local first = string.find(list, period, 1, true)
    has_any = has_any or first ~= nil
    if first and string.find(list, period .. digit, first, true) then
      local hash = K .. ':digests:' .. period .. digit
      ---@type string|false
      local field = call('HGET', hash, digest)
      local came = field and tonumber(field)
      -- The key's expiry was not set by the same reading of the clock.
      local is_lost = came and came + KEY_LIFETIME * 1000 - 100 > now.milliseconds
          and came > tonumber(call('GET', K .. ':voided:' .. source) or 0)
      if is_lost or (not came and call('EXISTS', hash) == 0) then
        return ''
      end
    end
  end
  return has_any and list or ''
end

---@param K string
---@param list string what `Digests.read` gave
---@param digest string
---@param now Moment
function Digests.add(K, list, digest, now)
  local name = now.period .. ':' .. string.sub(digest, -1)
  local hash = K .. ':digests:' .. name
  if string.find(list, name, 1, true) then
    call('HSET', hash, digest, now.text)
    call('EXPIRE', K .. ':digests', LIST_LIFETIME)
    return
  end
  -- It may be left from before a delete or a loss.
  call('UNLINK', hash)
  call('HSET', hash, digest, now.text)
  call('EXPIRE', hash, HASH_LIFETIME)
  local oldest = tonumber(now.period) - 1
  local kept = string.gsub(list, '(%d+):%x ?', function(period)
    return tonumber(period) < oldest and '' or nil
  end)
  call('SET', K .. ':digests', name .. ' ' .. kept, 'EX', LIST_LIFETIME)
end


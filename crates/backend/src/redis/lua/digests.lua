-- A second record of a channel's idempotency keys. Without it, a key that Redis has evicted would look new.
--
-- `K:digests` lists the hashes `K:digests:NAME`, which have the millisecond at which each key came. A
-- name is a period and a digest's last digit, so that no hash takes Redis long to free.

local Digests = {}

-- `IdempotencyKey::LIFETIME` is the same.
local KEY_LIFETIME = 300

--- The hashes that still count, or nothing if Redis may have had this key and lost it.
---@param K string
---@param digest string
---@param source string for a wildcard's copy, what the `*` stands for
---@param now number in milliseconds
---@return string list
function Digests.read(K, digest, source, now)
  local list, oldest = '', math.floor(now / 1000 / KEY_LIFETIME) - 1
  for period, digit in string.gmatch(call('GET', K .. ':digests') or '', '(%d+):(%x)') do
    if tonumber(period) >= oldest then
      local name = period .. ':' .. digit
      list = list .. name .. ' '
      if digit == string.sub(digest, -1) then
        local hash = K .. ':digests:' .. name
        local came = tonumber(call('HGET', hash, digest) or 0)
        -- The key's expiry was not set by the same reading of the clock.
        local is_lost = came + KEY_LIFETIME * 1000 - 100 > now
            and came > tonumber(call('GET', K .. ':voided:' .. source) or 0)
        if is_lost or (came == 0 and call('EXISTS', hash) == 0) then
          return ''
        end
      end
    end
  end
  return list
end

---@param K string
---@param list string what `Digests.read` gave
---@param digest string
---@param now number in milliseconds
function Digests.add(K, list, digest, now)
  local name = string.format('%d:%s', math.floor(now / 1000 / KEY_LIFETIME), string.sub(digest, -1))
  local hash, is_new = K .. ':digests:' .. name, not string.find(list, name, 1, true)
  if is_new then
    -- It may be left from before a delete or a loss.
    call('UNLINK', hash)
  end
  call('HSET', hash, digest, string.format('%.3f', now))
  if is_new then
    call('EXPIRE', hash, 2 * KEY_LIFETIME + 1)
  end
  call('SET', K .. ':digests', is_new and list .. name or list, 'EX', KEY_LIFETIME + 2)
end

---@param clock string[] the reply of TIME
---@return number
function Digests.milliseconds(clock)
  return tonumber(clock[1]) * 1000 + tonumber(clock[2]) / 1000
end


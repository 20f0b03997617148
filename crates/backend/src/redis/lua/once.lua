-- Publishes a message that has an idempotency key, unless its channel has seen that key.
--
-- `K:key:DIGEST` holds the channel's generation of keys, and the answer to the first publish.
-- `K:keys` holds the present generation and a count, so a delete voids all keys by removing just that.

local Once = {}

-- For one channel, in each period of KEY_LIFETIME.
local MAX_KEYS = 1000000

--- Worked out for the script's first key.
---@type Moment?
local moment = nil

--- A wildcard's copy has a key that depends on the original's id, which a retry changes once the original's
--- channel has lost its key. So its `digests` go on with one that does not, and with what the `*` stands for.
--- `publish` is told whether Redis can vouch for no earlier key: there was none, or one is lost.
---@param K string
---@param digests string
---@param clock string[] the reply of TIME at the script's start
---@param publish fun(is_first_key: boolean): integer, integer, integer, integer, integer
---@return string status, integer, integer, integer, integer, integer
function Once.publish(K, digests, clock, publish)
  local digest, source = string.sub(digests, 1, 32), string.sub(digests, 65)
  local lasting_digest = #digests > 32 and string.sub(digests, 33, 48) or string.sub(digests, 1, 16)
  local name = K .. ':key:' .. digest
  moment = moment or Digests.moment(clock)
  local period = moment.period
  local generation, counted_in, counted = string.match(call('GET', K .. ':keys') or '', '^(%S+) (%d+) (%d+)$')
  ---@type string|false
  local seen = generation and call('GET', name)
  local seen_in, answer = string.match(seen or '', '^(%S+) (.*)$')
  if seen and seen_in == generation then
    local numbers = {}
    for number in string.gmatch(answer, '%S+') do
      numbers[#numbers + 1] = tonumber(number)
    end
    return 'REPEATED', numbers[1], numbers[2], numbers[3], numbers[4], numbers[5]
  end
  local count = counted_in == period and tonumber(counted) or 0
  if count >= MAX_KEYS then
    error('TOOMANYKEYS', 0)
  end
  generation = generation or clock[1] .. '.' .. clock[2]
  -- A replica or a full Redis refuses the first write. That has to come before any announcement.
  call('SET', K .. ':keys', string.format('%s %s %d', generation, period, count + 1), 'EX', KEY_LIFETIME + 1)
  local hashes = Digests.read(K, lasting_digest, source, moment)
  local messages, subscribers, last_seen, time, tag = publish(hashes == '')
  Digests.add(K, hashes, lasting_digest, moment)
  if time == 0 then
    -- `nostore` has no ids, but the keys of a wildcard's copies must differ from those before a delete.
    tag = tonumber(clock[2]) or 0
  end
  answer = string.format('%s %d %d %d %d %d', generation, messages, subscribers, last_seen, time, tag)
  call('SET', name, answer, 'EX', KEY_LIFETIME)
  return '', messages, subscribers, last_seen, time, tag
end


-- Stands in for INFO where that gives no `run_id`. See description.rs.
--
-- ARGV[4] on: a key of the namespace, which also begins the topics of tokens; the session's token or
-- the one that it proposes; the tokens that no longer count; and the keys that may hold the agreed
-- one. In a cluster, only some of those are on this node.

local KEPT = 3600

local prefix, token, revoked = ARGV[4], ARGV[5], ARGV[6]
local is_replica = Common.is_replica(prefix)

---@param other string
---@return integer|nil count `nil` if an ACL forbids the question
local function subscribers(other)
  return redis.pcall('PUBSUB', 'NUMSUB', prefix .. ':token:' .. other)[2]
end

--- A subscription is neither saved nor replicated, so one shows that the token was made for this process.
---@param other string|false
---@return boolean
local function is_valid(other)
  return other and not string.find(revoked, other, 1, true) and (subscribers(other) or 0) > 0
end

---@type string[], (string|false)[]
local keys, values = {}, {}
local agreed = nil
for i = 7, is_replica and 0 or #ARGV do
  local value = redis.pcall('GET', ARGV[i])
  if type(value) ~= 'table' then
    values[#values + 1], keys[#keys + 1] = value, ARGV[i]
    agreed = agreed or (is_valid(value) and value)
  end
end
-- Workers with different names for one master would begin term after term. So there is no token where
-- no subscription shows, or where the one key outside a cluster is refused.
if #keys > 0 then
  token = agreed or (is_valid(token) and token) or '0'
elseif not is_replica and ARGV[7] == prefix .. ':token' then
  token = '0'
end
-- A worker that may not ask takes the name that the others have, though it cannot rely on it.
local named = token == '0' and not subscribers(token) and values[1] or token
for i, key in ipairs(keys) do
  if token ~= '0' and (values[i] ~= token or call('TTL', key) < KEPT / 2) then
    -- A full server lets a script go on once it has written. Valkey counts no key of another node for that.
    redis.pcall('DEL', key .. ':none')
    redis.pcall('SET', key, token, 'EX', KEPT)
  end
end

---@type string[]
local clock = call('TIME')
return string.format('run_id:%s\r\ntoken:%s\r\nis_agreed:%d\r\nserver_time_usec:%s%06d\r\nrole:%s',
  string.sub(redis.sha1hex(Common.process_name() .. named), 1, 8), token, #keys > 0 and 1 or 0,
  clock[1], tonumber(clock[2]), is_replica and 'slave' or 'master')

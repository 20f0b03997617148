-- Stores a batch of messages in backup mode, under the ids that they have in nginx. After its four
-- usual fields, each has its id, that of the message before, whether there is a gap between the two,
-- how many idempotency keys the channel had, and the second of the latest. Each worker sends its own
-- copies, so they come in any order, and a retry brings one twice.

local FIELDS = 9
local compare = Channel.compare

--- Links two neighbours in the buffer as C nchan reads them, if both are there.
---@param prefix string
---@param older string|false
---@param newer string|false
local function link(prefix, older, newer)
  if older and newer and call('EXISTS', prefix .. older) == 1 and call('EXISTS', prefix .. newer) == 1 then
    local time, tag = Common.split(older)
    call('HSET', prefix .. older, 'next', newer)
    call('HSET', prefix .. newer, 'prev_time', time, 'prev_tag', tag)
  end
end

--- Has a resume from this id, or from before it, get a gap notice.
---@param K string
---@param id string
local function note_gap(K, id)
  if compare(id, call('HGET', K, 'lost')) > 0 then
    call('HSET', K, 'lost', id, 'lost_noticed', id)
  end
end

---@param K string
---@param i integer where the message is in ARGV
---@param limit integer
---@param ttl integer
local function store(K, i, limit, ttl)
  local prefix, list, id, previous = K .. ':msg:', K .. ':messages', ARGV[i + 4], ARGV[i + 5]
  local time, tag = Common.split(id)
  local deflate, labels = Batch.options(ARGV[i + 3])
  while call('EXISTS', prefix .. id) == 1 do
    ---@type (string|false)[]
    local other = call('HMGET', prefix .. id, 'data', 'content_type', 'eventsource_event')
    if other[1] == ARGV[i] and other[2] == ARGV[i + 1] and other[3] == ARGV[i + 2] then
      return
    end
    -- Another nginx gave the same id, so a resume from either cannot be trusted.
    tag = tag + 1
    id = Channel.id(time, tag)
    note_gap(K, id)
  end
  ---@type string|false
  local last = call('HGET', K, 'current_message')
  if not last then
    -- If there is a buffer, K has been evicted with its note of a gap.
    last = call('LINDEX', list, '0')
    if last then
      note_gap(K, last)
    end
  end
  if ARGV[i + 6] == '1' then
    note_gap(K, previous)
  end
  if limit > 0 then
    local key, place = prefix .. id, Channel.count_newer(list, id)
    ---@type string|false, string|false
    local older, newer = call('LINDEX', list, place), place > 0 and call('LINDEX', list, place - 1)
    call('HSET', key, 'id', id, 'time', time, 'tag', tag, 'prev_time', '0', 'prev_tag', '0', 'ttl', ttl, 'content_type',
      ARGV[i + 1], 'eventsource_event', ARGV[i + 2], 'compression', deflate, 'data', ARGV[i])
    call('EXPIRE', key, ttl)
    if labels then
      call('HSET', key, 'labels', labels)
    end
    -- A link must not lead past the message of another worker or server, which may leave the buffer first.
    previous = older and compare(older, previous) > 0 and older or previous
    if previous ~= '0:0' then
      call('HSET', key, 'prev', previous)
    end
    if newer and call('EXISTS', prefix .. newer) == 1 and compare(call('HGET', prefix .. newer, 'prev'), id) < 0 then
      call('HSET', prefix .. newer, 'prev', id)
    end
    if newer then
      call('LINSERT', list, 'AFTER', newer, id)
    else
      call('LPUSH', list, id)
    end
    link(prefix, older, id)
    link(prefix, id, newer)
  end
  if compare(id, last) > 0 then
    call('HSET', K, 'current_message', id, 'time', time, 'max_stored_messages', limit)
    if ARGV[i + 7] ~= '0' then
      call('HSET', K, 'keys', ARGV[i + 7], 'keyed', ARGV[i + 8])
    end
    local last_time, last_tag = Common.split(last)
    local payload = { 'max_msgs+msg', limit, ttl, time, tag, last_time, last_tag, ARGV[i], ARGV[i + 1], ARGV[i + 2],
      tonumber(deflate) }
    call(Common.announce, K .. ':pubsub', pack(payload, Common.database) .. (labels and pack(labels) or ''))
  end
end

---@param at integer
---@param count integer
---@return integer, integer, integer, integer, integer
local function copy(at, count)
  local K, ttl = ARGV[at], tonumber(ARGV[at + 3]) or 0
  local limit = Batch.buffer_length(ARGV[at + 2], call('HGET', K, 'max_stored_messages'))
  local list = K .. ':messages'
  ---@type string|false
  local tombstone = call('GET', K .. ':deleted')
  for i = at + 4, at + 3 + FIELDS * count, FIELDS do
    if compare(ARGV[i + 4], tombstone) > 0 then
      store(K, i, limit, ttl)
    end
  end
  ---@type integer
  local length = call('LLEN', list)
  for _, id in ipairs(length > limit and call('RPOP', list, length - limit) or {}) do
    call('DEL', K .. ':msg:' .. id)
  end
  Common.prune(K, math.min(length, limit), 0)
  Common.expire(K, math.max(call('TTL', K), ttl + 1))
  return 0, 0, 0, 0, 0
end

return Batch.each_run(FIELDS, copy)

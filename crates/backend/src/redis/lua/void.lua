-- Tells the wildcard ARGV[4] that the channel for which its `*` stands for ARGV[5] has been deleted.
-- That channel's idempotency keys may then come again, although Redis has lost nothing.

local K = ARGV[4]
Common.require_master(K)
if call('EXISTS', K .. ':digests') == 1 then
  call('SET', K .. ':voided:' .. ARGV[5], Digests.moment(call('TIME')).text, 'EX', KEY_LIFETIME)
end
return 0

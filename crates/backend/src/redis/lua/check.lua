-- Checks that the channel ARGV[4] has the message ARGV[5], which the earlier master ARGV[6] accepted.
-- The reply is 1 if it does not.

local is_lost = Channel.check_for_loss(ARGV[4], ARGV[5], ARGV[6])
return is_lost and 1 or 0

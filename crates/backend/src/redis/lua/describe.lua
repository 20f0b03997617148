-- Stands in for INFO where that is refused. ARGV[4] is a key of the namespace.

---@type string[]
local clock = call('TIME')
return string.format('run_id:%s\r\nserver_time_usec:%s%06d\r\nrole:%s', Common.process_name(), clock[1],
  tonumber(clock[2]), Common.is_replica(ARGV[4]) and 'slave' or 'master')

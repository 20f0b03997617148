-- Reports on the channel ARGV[3].

return Common.info(ARGV[3])

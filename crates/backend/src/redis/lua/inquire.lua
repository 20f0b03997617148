-- Asks the subscribers of the channel ARGV[3] to answer the inquiry ARGV[4].

return call(Common.announce, ARGV[3] .. ':pubsub', pack({ 'alert', 'subscriber info', tonumber(ARGV[4]) }))

# The HTTP publisher: statuses, channel info and the message buffer.

--- pubsub

=== TEST 1: a message that nobody waits for is accepted with 202
--- request
POST /pub?id=a
hello
--- error_code: 202
--- response_headers
Content-Type: text/plain
--- response_body_like
^queued messages: 1\r\nlast requested: -1 sec\. ago\r\nactive subscribers: 0\r\nlast message id: \d+:0$
--- request
GET /sub?id=a
--- response_body: hello

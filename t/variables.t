# The $nchan_* variables and nchan_stub_status.

--- pubsub

=== TEST 1: a publisher's variables describe the message and the channel
--- config
nchan_channel_group g;
add_header X-Seen "$nchan_channel_id|$nchan_publisher_type|$nchan_subscriber_type|$nchan_channel_message_count|$nchan_channel_subscriber_count|$nchan_channel_subscriber_last_seen|$nchan_message_id" always;
--- request
POST /pub?id=a
hello
--- error_code: 202
--- response_headers_like
X-Seen: ^a\|http\|\|1\|0\|0\|\d+:0$

=== TEST 2: a subscriber's variables name its transport and its ids
--- config
add_header X-Seen "$nchan_subscriber_type|$nchan_publisher_type|$nchan_prev_message_id|$nchan_message_id";
--- request
POST /pub?id=a
hello
--- error_code: 202
--- request
GET /sub?id=a
--- response_headers_like
X-Seen: ^longpoll\|\|0:0\|\d+:0$
--- request
GET /poll?id=a&last_event_id=1000:5
--- response_headers_like
X-Seen: ^intervalpoll\|\|1000:5\|\d+:0$

=== TEST 3: the first four multiplexed ids have a variable each
--- config
add_header X-Seen "$nchan_channel_id|$nchan_channel_id1|$nchan_channel_id2|$nchan_channel_id3|$nchan_channel_id4" always;
--- request
POST /pub?id=a,b,c
--- error_code: 202
--- response_headers
X-Seen: a|a|b|c|

=== TEST 4: nchan_stub_status has its sixteen lines, and the variables agree
--- workers: 1
--- config
location = /status { nchan_stub_status; }
location = /variables {
    return 200 "$nchan_stub_status_total_published_messages $nchan_stub_status_stored_messages $nchan_stub_status_channels $nchan_stub_status_subscribers $nchan_stub_status_shared_memory_used $nchan_version";
}
--- http_config
nchan_shared_memory_size 32m;
--- request
POST /pub?id=a
--- error_code: 202
--- request
POST /pub?id=a
--- error_code: 202
--- request
GET /status
--- response_headers
Content-Type: text/plain
--- response_body_like
^total published messages: 2\nstored messages: 2\nshared memory used: \d+K\nshared memory limit: 32768K\nchannels: 1\nsubscribers: 0\nredis pending commands: 0\nredis connected servers: 0\nredis unhealthy upstreams: 0\ntotal redis commands sent: 0\ntotal interprocess alerts received: \d+\ninterprocess alerts in transit: \d+\ninterprocess queued alerts: \d+\ntotal interprocess send delay: \d+\ntotal interprocess receive delay: \d+\nnchan version: \d+\.\d+\.\d+\n$
--- request
GET /variables
--- response_body_like
^2 2 1 0 \d+K \d+\.\d+\.\d+$

=== TEST 5: a multiplexed subscriber starts from 0:0
--- config
add_header X-Seen $nchan_prev_message_id;
--- request
POST /pub?id=a
one
--- error_code: 202
--- request
GET /sub?id=a,b
--- response_headers
X-Seen: 0:0

# Group accounting, limits and the group endpoint.

--- workers: 1
--- pubsub
--- config
nchan_channel_group $arg_group;
nchan_channel_group_accounting on;
location = /group {
    nchan_group_location;
    nchan_group_max_channels $arg_channels;
    nchan_group_max_subscribers $arg_subscribers;
    nchan_group_max_messages $arg_messages;
    nchan_group_max_messages_memory $arg_memory;
    nchan_group_max_messages_disk $arg_disk;
}

=== TEST 1: a group counts its own channels, messages and memory
--- request
POST /pub?group=g&id=a
one
--- error_code: 202
--- request
POST /pub?group=g&id=b
two
--- error_code: 202
--- request
POST /pub?group=other&id=a
three
--- error_code: 202
--- request
GET /group?group=g
--- response_body_like
^channels: 2\r\nsubscribers: 0\r\nmessages: 2\r\nshared memory used by messages: [1-9]\d+ bytes\r\ndisk space used by messages: 0 bytes\r\nlimits:\r\n  max channels: 0\r\n

=== TEST 2: POST sets the limits that have a value, and 0 lifts one
--- request
POST /group?group=g&channels=1&subscribers=2&messages=3&memory=1.5k&disk=2m
--- request
POST /group?group=g&subscribers=0
--- response_body_like
limits:\r\n  max channels: 1\r\n  max subscribers: 0\r\n  max messages: 3\r\n  max messages shared memory: 1536\r\n  max messages disk space: 2097152\r\n$

=== TEST 3: a limit that does not parse is refused by its name
--- request
POST /group?group=g&messages=many
--- error_code: 403
--- response_body: invalid nchan_group_max_messages value

=== TEST 4: the endpoint answers in JSON, YAML and XML too
--- request
POST /group?group=g&messages=3
--- more_headers
Accept: application/json
--- response_headers
Content-Type: text/json
--- response_body_like
(?s)^\{.*"messages_disk": 0,.*"limits": \{.*"messages": 3,
--- request
GET /group?group=g
--- more_headers
Accept: text/yaml
--- response_body_like
(?s)^---.*limits:.*  messages: 3\r\n
--- request
GET /group?group=g
--- more_headers
Accept: text/xml
--- response_body_like
(?s)<limits>.*<messages>3</messages>

=== TEST 5: the message limit refuses a publish
--- request
POST /group?group=g&messages=1
--- request
POST /pub?group=g&id=a
one
--- error_code: 202
--- request
POST /pub?group=g&id=b
two
--- error_code: 403
--- response_body: Group limit reached for number of messages.

=== TEST 6: the memory limit refuses a publish
--- request
POST /group?group=g&memory=10
--- request
POST /pub?group=g&id=a
more than ten bytes
--- error_code: 403
--- response_body: Group limit reached for memory used by messages.

=== TEST 7: DELETE removes the group's channels and keeps its limits
--- request
POST /group?group=g&messages=5
--- request
POST /pub?group=g&id=a
mine
--- error_code: 202
--- request
POST /pub?group=other&id=a
theirs
--- error_code: 202
--- request
DELETE /group?group=g
--- request
GET /poll?group=g&id=a
--- error_code: 304
--- request
GET /poll?group=other&id=a
--- response_body: theirs
--- request
GET /group?group=g
--- response_body_like
max messages: 5\r\n

=== TEST 8: a limit on a publisher location binds the whole group
--- config
location = /limited { nchan_publisher; nchan_channel_id a; nchan_group_max_messages 1; }
--- request
POST /limited?group=g
one
--- error_code: 202
--- request
POST /pub?group=g&id=b
two
--- error_code: 403

=== TEST 9: the endpoint needs accounting
--- config
location = /off { nchan_group_location; nchan_channel_group_accounting off; }
--- request
GET /off?group=g
--- error_code: 403
--- response_body: Channel group accounting is disabled.

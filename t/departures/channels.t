# Deleting, splitting ids and group limits, where C nchan gets them wrong.

--- pubsub
--- config
nchan_channel_group g;
nchan_channel_group_accounting on;
location = /limits {
    nchan_group_location;
    nchan_group_max_channels $arg_channels;
    nchan_group_max_messages_disk $arg_disk;
}
location = /existing {
    nchan_subscriber intervalpoll;
    nchan_channel_id $arg_id;
    nchan_channel_id_split_delimiter ,;
    nchan_subscribe_existing_channels_only on;
}

=== TEST 1: a deleted channel is gone at once
--- request
POST /pub?id=a
--- error_code: 202
--- request
DELETE /pub?id=a
--- request
GET /pub?id=a
--- error_code: 404
--- request
DELETE /pub?id=a
--- error_code: 404
--- request
GET /existing?id=a
--- error_code: 403

=== TEST 2: a multiplexed subscriber is admitted once all of its channels exist
--- request
POST /pub?id=a
hello
--- error_code: 202
--- request
GET /existing?id=a,b
--- error_code: 403
--- request
POST /pub?id=b
--- error_code: 202
--- request
GET /existing?id=a,b
--- response_body: hello

=== TEST 3: a delimiter of several bytes keeps a short last id
--- config
location = /wide { nchan_publisher; nchan_channel_id $arg_id; nchan_channel_id_split_delimiter ---; }
--- request
POST /wide?id=first---b
hello
--- error_code: 202
--- request
GET /poll?id=b
--- response_body: hello

=== TEST 4: a trailing delimiter is not part of an id
--- request
POST /pub?id=a,b,
hello
--- error_code: 202
--- request
GET /poll?id=b
--- response_body: hello

=== TEST 5: a group endpoint without delete refuses it and changes nothing
--- config
location = /group { nchan_group_location get set; }
--- request
POST /pub?id=a
hello
--- error_code: 202
--- request
DELETE /group
--- error_code: 403
--- request
GET /poll?id=a
--- response_body: hello

=== TEST 6: a limit of two channels allows two, and refuses only a third
--- request
POST /limits?channels=2
--- request
POST /pub?id=a
--- error_code: 202
--- request
POST /pub?id=b
--- error_code: 202
--- request
POST /pub?id=c
--- error_code: 403
--- response_body: Group limit reached for number of channels.
--- request
GET /poll?id=c
--- error_code: 403
--- request
POST /pub?id=a
--- error_code: 202
--- request
GET /poll?id=b

=== TEST 7: the disk limit applies only to bodies on disk
--- config
location = /spooled { nchan_publisher; nchan_channel_id a; client_body_in_file_only clean; }
--- request
POST /limits?disk=4
--- request
POST /pub?id=a
in memory
--- error_code: 202
--- request
POST /spooled
in a file
--- error_code: 403
--- response_body: Group limit reached for disk space used by messages.

=== TEST 8: a multiplexed publish reports that one channel refused it
--- request
POST /limits?channels=1
--- request
POST /pub?id=a
--- error_code: 202
--- request
POST /pub?id=a,b
--- error_code: 403
--- response_body: Group limit reached for number of channels.

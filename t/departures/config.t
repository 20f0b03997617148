# Configuration that C nchan refuses although it documents it, drops silently, or explains less.

=== TEST 1: a wrong transport is answered with the accepted ones
--- config
location / { nchan_subscriber pigeon; }
--- must_die
--- error_log_like
pigeon.*longpoll.* in .*nginx\.conf:\d+
pigeon.*eventsource.* in .*nginx\.conf:\d+

=== TEST 2: a wrong publisher type is answered with the accepted ones
--- config
location / { nchan_publisher pigeon; }
--- must_die
--- error_log_like
pigeon.*http.*websocket.* in .*nginx\.conf:\d+

=== TEST 3: the compression strategy can be set
--- http_config
nchan_permessage_deflate_compression_strategy rle;
--- no_error_log
[warn]
[emerg]

=== TEST 4: the temporary path can be set
--- http_config
nchan_message_temp_path messages;
--- no_error_log
[warn]
[emerg]

=== TEST 5: nchan_channel_subscriber_id is known
--- config
location / { nchan_subscriber; nchan_channel_subscriber_id a; }
--- no_error_log
[warn]
[emerg]

=== TEST 6: a buffer length that is no number gets a warning
--- config
location / { nchan_message_buffer_length bogus; }
--- error_log_like
\[warn\].*bogus.* in .*nginx\.conf:\d+

=== TEST 7: a message timeout in milliseconds gets a warning
--- config
location / { nchan_message_timeout 500ms; }
--- error_log_like
\[warn\].*500ms.* in .*nginx\.conf:\d+

=== TEST 8: publisher types that nchan_pubsub ignores get a warning
--- config
location / { nchan_pubsub eventsource websocket; }
--- error_log_like
\[warn\].*nchan_pubsub.* in .*nginx\.conf:\d+

=== TEST 9: an empty temporary path is refused
--- http_config
nchan_message_temp_path "";
--- must_die
--- error_log: has an empty path

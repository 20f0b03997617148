# The PostgreSQL directives, as `nginx -t` reads them.

=== TEST 1: every directive loads, and an upstream may follow its use
--- http_config
nchan_postgres_pass db;
upstream db {
    nchan_postgres_server "postgresql://app:secret@127.0.0.1:$TEST_NGINX_CLOSED_PORT/shop?sslmode=prefer";
    nchan_postgres_server "host=$TEST_NGINX_SERVER_ROOT user=app password='a b'";
    nchan_postgres_namespace "";
    nchan_postgres_format segmented;
    nchan_postgres_ping_interval 0;
    nchan_postgres_idle_channel_timeout 1h;
    nchan_postgres_max_message_size 2m;
}
--- pubsub
--- no_error_log
[warn]

=== TEST 2: the upstream has to exist
--- config
location = /a { nchan_pubsub; nchan_channel_id a; nchan_postgres_pass nowhere; }
--- must_die
--- error_log_like
"nowhere".*nginx.conf:\d+

=== TEST 3: the upstream needs a server
--- http_config
upstream db { server 127.0.0.1:$TEST_NGINX_CLOSED_PORT; nchan_postgres_format plain; }
--- config
location = /a { nchan_pubsub; nchan_channel_id a; nchan_postgres_pass db; }
--- must_die
--- error_log
nchan_postgres_server

=== TEST 4: a wrong connection string is not quoted
--- http_config
upstream db { nchan_postgres_server "postgresql://app:top@secret@127.0.0.1/shop"; }
--- must_die
--- error_log_like
%40.*nginx.conf:\d+
--- no_error_log
secret

=== TEST 5: a wrong format gets the accepted values
--- http_config
upstream db { nchan_postgres_format json; }
--- must_die
--- error_log_like
plain.*segmented.*nginx.conf:\d+

=== TEST 6: a namespace has to leave room for a hash
--- http_config
upstream db { nchan_postgres_namespace 1234567890123456789012345678901; }
--- must_die
--- error_log
30 bytes

=== TEST 7: a block cannot name both backends
--- http_config
upstream db {
    nchan_postgres_server "host=127.0.0.1 port=$TEST_NGINX_CLOSED_PORT user=app";
    nchan_redis_server 127.0.0.1:$TEST_NGINX_CLOSED_PORT;
}
nchan_postgres_pass db;
nchan_redis_pass db;
--- pubsub
--- must_die
--- error_log
also names Redis

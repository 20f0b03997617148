# HTTP requests that C nchan leaves unanswered or answers wrongly.

--- pubsub
--- config
nchan_subscriber_timeout 1s;

=== TEST 1: other methods get 405 with Allow
--- request
HEAD /sub?id=a
--- error_code: 405
--- response_headers
Allow: GET
--- request
PATCH /pub?id=a
hello
--- error_code: 405
--- response_headers
Allow: GET, POST, PUT, DELETE
--- request
GET /pub?id=a
--- error_code: 404

=== TEST 2: TE is read as a list
--- request
GET /sub?id=a
--- more_headers
TE: chunked;q=1
--- response_headers
Transfer-Encoding: chunked
--- request
GET /sub?id=a
--- more_headers
TE: chunked, trailers
--- response_headers
Transfer-Encoding: chunked

=== TEST 3: HTTP/1.0 is not served the chunked transport
--- request
POST /pub?id=a
hello
--- error_code: 202
--- request
GET /sub?id=a HTTP/1.0
--- more_headers
TE: chunked
--- response_headers
Content-Length: 5
!Transfer-Encoding
--- response_body: hello

=== TEST 4: OPTIONS works where only chunked, multipart or raw streams are served
--- config
location = /chunked { nchan_subscriber chunked; nchan_channel_id a; }
location = /multipart { nchan_subscriber multipart; nchan_channel_id a; }
--- request
OPTIONS /chunked
--- response_headers
Allow: GET
--- request
OPTIONS /multipart
--- response_headers
Allow: GET
--- request
OPTIONS /raw?id=a
--- response_headers
Allow: GET

=== TEST 5: the 403 for an origin does not allow that origin
--- config
nchan_access_control_allow_origin https://app.example;
--- request
GET /sub?id=a
--- more_headers
Origin: https://other.example
--- error_code: 403
--- response_headers
!Access-Control-Allow-Origin
!Access-Control-Allow-Credentials

=== TEST 6: a carriage return starts a line of data, not a field
--- request eval
"POST /pub?id=a\na\r\revent: admin\rid: 1:0\rdata: forged"
--- error_code: 202
--- request
GET /sub?id=a
--- more_headers
Accept: text/event-stream
--- response_body_like
^: hi\n\nid: \d+:0\ndata: a\ndata: \ndata: event: admin\ndata: id: 1:0\ndata: data: forged\n\n:408

=== TEST 7: a tag below -2, or too large for any integer, is a 400
--- request
GET /sub?id=a,b&last_event_id=1000:-3,[0]
--- error_code: 400
--- request
GET /sub?id=a,b&last_event_id=1000:[99999999999999999999999],0
--- error_code: 400
--- request
GET /sub?id=a&last_event_id=99999999999999999999999:0
--- error_code: 400

=== TEST 8: a constant buffer length beats an inherited variable one
--- config
location /outer {
    nchan_publisher;
    nchan_channel_id a;
    nchan_message_buffer_length $arg_length;
    location /outer/inner { nchan_message_buffer_length 0; }
}
--- request
POST /outer/inner?length=5
--- error_code: 202
--- response_body_like
^queued messages: 0\r\n

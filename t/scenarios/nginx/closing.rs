//! The end of a connection whose publisher has said `Connection: close`.

use std::io::Write;

use nchan_t::{Config, Nginx, PUBSUB, Request, Suite, Via, wait_until};

pub fn tests(suite: &mut Suite) {
    suite.test(nginx_does_not_linger_after_a_whole_body);
    suite.test(further_input_does_not_reset_the_connection);
}

fn start() -> Nginx {
    let config = Config::new(PUBSUB).workers(1);
    (config.server("lingering_timeout 1h; lingering_time 1h;")).start()
}

fn last_publish() -> Request {
    Request::post("/pub?id=a", "hello").header("Connection", "close")
}

fn nginx_does_not_linger_after_a_whole_body() {
    let nginx = start();
    let mut connection = nginx.connect(Via::Tcp).unwrap();
    connection.exchange(&last_publish()).unwrap().expect(202);
    // While nginx lingers, it takes any input.
    wait_until("a reset", || connection.write_all(b"x").is_err());
}

fn further_input_does_not_reset_the_connection() {
    let nginx = start();
    let mut connection = nginx.connect(Via::Tcp).unwrap();
    let input = [last_publish().to_bytes(), vec![b'\n'; 16 << 10]].concat();
    connection.write_all(&input).unwrap();
    connection.read_response().unwrap().expect(202);
    connection.write_all(&vec![b'\n'; 1 << 20]).unwrap();
    connection.expect_closed();
}

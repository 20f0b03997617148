//! What happens to a client, or to its worker, while a response waits in the write queue.
//!
//! A queue lingers only right after another was written. So each test holds the worker up, and
//! lines up a first response, the one that is to linger, and whatever is to disturb that.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::Command;
use std::time::Duration;

use nchan_t::{Config, Connection, Nginx, PUBSUB, Request, Suite, Transport, Via, run};

const IO_URING: [&str; 2] = ["on", "off"];
/// Gives each event an iteration of nginx's loop to itself, in the order in which they came.
const ONE_BY_ONE: &str = "epoll_events 1;";

pub fn tests(suite: &mut Suite) {
    suite.each(IO_URING, writes_are_made_though_nothing_else_happens);
    suite.each(IO_URING, a_request_that_comes_meanwhile_is_answered_next);
    suite.each(IO_URING, a_client_that_leaves_meanwhile_harms_no_other);
    suite.test(a_refused_body_that_comes_meanwhile_is_still_discarded);
    suite.test(an_exiting_worker_sends_its_last_response);
}

fn config(io_uring: &str) -> Config {
    // nginx opens a log whose name has a variable for each line, and that of a pipe waits for a reader.
    let hold = "location = /hold { root .; access_log pipe$is_args; return 204; }";
    let config = Config::new(PUBSUB).server(hold).workers(1);
    config.http(format!("nchan_io_uring {io_uring};"))
}

/// Two requests that lack only their last byte, so that even an exiting worker serves them.
struct Stage<'a> {
    nginx: &'a Nginx,
    holder: Connection,
    first: Connection,
}

impl<'a> Stage<'a> {
    fn set(nginx: &'a Nginx) -> Self {
        run(Command::new("mkfifo").arg(nginx.path("pipe")));
        let [holder, first] = ["/hold", "/pub?id=first"].map(|it| begin(nginx, &Request::get(it)));
        // By its answer, the worker has accepted those too.
        nginx.publish("/pub?id=first", "exists");
        Self {
            nginx,
            holder,
            first,
        }
    }

    /// The worker learns of what `act` does only afterwards, right behind a request that it answers.
    fn play(mut self, act: impl FnOnce()) {
        write(&self.holder, b"\n");
        self.holder.read_response().unwrap().expect(204);
        write(&self.first, b"\n");
        act();
        let mut pipe = File::open(self.nginx.path("pipe")).unwrap();
        pipe.read_to_end(&mut Vec::new()).unwrap();
        self.first.read_response().unwrap().expect(200);
    }
}

/// Sends all but the last byte of a request, which has to be a line feed.
fn begin(nginx: &Nginx, request: &Request) -> Connection {
    let connection = nginx.connect(Via::Tcp).unwrap();
    write(&connection, request.to_bytes().strip_suffix(b"\n").unwrap());
    connection
}

fn write(connection: &Connection, bytes: &[u8]) {
    connection.socket().write_all(bytes).unwrap();
}

fn begin_publish(nginx: &Nginx) -> Connection {
    begin(nginx, &Request::post("/pub?id=a", "hello\n"))
}

fn writes_are_made_though_nothing_else_happens(io_uring: &str) {
    let nginx = config(io_uring).events(ONE_BY_ONE).start();
    let transports = [Transport::WebSocket, Transport::LongPoll];
    let subscribers = transports.map(|it| nginx.subscribe(it, "a"));
    nginx.wait_for_subscribers("/pub?id=a", 2);
    let mut publisher = begin_publish(&nginx);
    Stage::set(&nginx).play(|| write(&publisher, b"\n"));
    publisher.read_response().unwrap().expect(201);
    for mut subscriber in subscribers {
        subscriber.expect(["hello\n"]);
    }
}

fn a_request_that_comes_meanwhile_is_answered_next(io_uring: &str) {
    let nginx = config(io_uring).events(ONE_BY_ONE).start();
    let mut poller = nginx.send(Transport::LongPoll.of("a"));
    nginx.wait_for_subscribers("/pub?id=a", 1);
    let publisher = begin_publish(&nginx);
    Stage::set(&nginx).play(|| {
        write(&publisher, b"\n");
        poller.send(&Request::get("/poll?id=first")).unwrap();
    });
    for text in ["hello\n", "exists"] {
        assert_eq!(poller.read_response().unwrap().text(), text);
    }
}

fn a_client_that_leaves_meanwhile_harms_no_other(io_uring: &str) {
    let nginx = config(io_uring).events(ONE_BY_ONE).start();
    let poller = nginx.send(Transport::LongPoll.of("a"));
    let mut stream = nginx.send(Transport::EventSource.of("a"));
    stream.read_head().unwrap();
    nginx.wait_for_subscribers("/pub?id=a", 2);
    let (mut publisher, mut newcomers) = (begin_publish(&nginx), Vec::new());
    Stage::set(&nginx).play(|| {
        write(&publisher, b"\n");
        poller.reset();
        stream.reset();
        // These get the descriptors of those that left.
        newcomers.extend([(); 2].map(|()| nginx.send("/poll?id=first")));
    });
    publisher.read_response().unwrap().expect(201);
    for mut newcomer in newcomers {
        assert_eq!(newcomer.read_response().unwrap().text(), "exists");
    }
    nginx.wait_for_subscribers("/pub?id=a", 0);
}

fn a_refused_body_that_comes_meanwhile_is_still_discarded() {
    let application = TcpListener::bind("127.0.0.1:0").unwrap();
    let guarded = format!(
        "location = /authorize {{ proxy_pass http://{}; }}
        location = /guarded {{ nchan_publisher; nchan_channel_id a; nchan_authorize_request /authorize; }}",
        application.local_addr().unwrap()
    );
    let nginx = config("off").events(ONE_BY_ONE).server(guarded).start();
    let faulty = Request::post("/guarded", "hello\n").header("X-Nchan-Final", "maybe");
    let mut client = begin(&nginx, &faulty);
    let (mut call, _) = application.accept().unwrap();
    let mut lines = BufReader::new(&call).lines();
    while !lines.next().unwrap().unwrap().is_empty() {}
    Stage::set(&nginx).play(|| {
        call.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").unwrap();
        let next = Request::get("/poll?id=first").to_bytes();
        write(&client, &[b"\n", &next[..]].concat());
    });
    client.read_response().unwrap().expect(400);
    assert_eq!(client.read_response().unwrap().text(), "exists");
}

fn an_exiting_worker_sends_its_last_response() {
    let nginx = config("off").start();
    let mut publisher = begin_publish(&nginx);
    let stage = Stage::set(&nginx);
    nginx.reload();
    stage.play(|| {
        write(&publisher, b"\n");
        // So its next look at whether it is done comes in the same iteration.
        std::thread::sleep(Duration::from_millis(20));
    });
    publisher.read_response().unwrap().expect(202);
}

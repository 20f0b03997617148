//! PostgreSQL replays nothing, so no subscriber stays connected across a gap.

use nchan_t::Transport::{EventSource, WebSocket};
use nchan_t::{Nginx, Pid, Request, Signal, Subscriber, Suite, letters, signal, wait_until};

use super::{Postgres, listening_worker, other_worker, publish_when_up, resume, subscribe_when_up};
use crate::monitoring::check_backend;

pub fn tests(suite: &mut Suite) {
    suite.test(a_terminated_listener_closes_the_subscribers);
    suite.test(a_client_that_resumes_is_told_of_a_gap_but_not_of_a_reload);
    suite.test(a_key_whose_delete_may_have_been_missed_makes_a_gap);
    suite.test(a_terminated_publisher_leaves_them_alone);
    suite.test(publishers_get_503_until_a_restart_is_over);
    suite.test(nginx_starts_before_the_database);
    suite.test(a_silent_database_is_found_out);
    suite.test(the_listening_workers_death_closes_the_subscribers);
    suite.test(another_workers_death_does_not);
    suite.test(full_memory_refuses_publishers_and_is_a_gap_for_notifications);
    suite.test(monitoring_shows_its_health_and_commands);
}

fn monitoring_shows_its_health_and_commands() {
    let postgres = Postgres::start();
    let (stop, restart) = (|| postgres.stop(Signal::INT), || postgres.run());
    check_backend(postgres.config(""), "postgres", "db", stop, restart);
}

fn on(worker: Pid) -> Request {
    Request::get("/sub?id=a").worker(worker)
}

/// A subscriber in each worker, which has had a message.
fn subscribers(nginx: &Nginx) -> Vec<Subscriber<'_>> {
    let subscribe = |worker| nginx.subscribe_at(WebSocket, on(worker));
    let mut subscribers: Vec<_> = nginx.workers().into_iter().map(subscribe).collect();
    nginx.publish("/pub?id=a", "before");
    subscribers
        .iter_mut()
        .for_each(|subscriber| drop(subscriber.expect(["before"])));
    subscribers
}

#[track_caller]
fn assert_gap(nginx: &Nginx, subscribers: Vec<Subscriber>) {
    for mut subscriber in subscribers {
        assert!(
            !subscriber.expect_end().contains("410"),
            "it was not deleted"
        );
    }
    nginx.wait_for_log("a gap in");
}

/// What came before the gap is not replayed as if nothing were missing.
#[track_caller]
fn assert_recovers(postgres: &Postgres, nginx: &Nginx) {
    let mut subscriber = subscribe_when_up(nginx, &Request::get("/sub?id=a"));
    postgres.query("NOTIFY \"nchan:a\", 'after'");
    publish_when_up(nginx, "/pub?id=a", "and on");
    subscriber.expect(["after", "and on"]);
}

fn terminate(postgres: &Postgres, role: &str) {
    for pid in postgres.sessions(role) {
        assert_eq!(
            postgres.query(format!("SELECT pg_terminate_backend({pid}, 20000)")),
            "t"
        );
    }
}

fn a_terminated_listener_closes_the_subscribers() {
    let postgres = Postgres::start();
    let nginx = postgres.config("").start();
    let subscribers = subscribers(&nginx);
    terminate(&postgres, "listener");
    assert_gap(&nginx, subscribers);
    assert_recovers(&postgres, &nginx);
}

fn a_client_that_resumes_is_told_of_a_gap_but_not_of_a_reload() {
    let postgres = Postgres::start();
    let nginx = postgres
        .config("")
        .http("nchan_subscriber_gap_notice on;")
        .start();
    let id = nginx.publish("/pub?id=a", "before").last_message_id;
    let resume = Request::get("/sub?id=a").header("Last-Event-ID", id);
    let is_told = || {
        subscribe_when_up(&nginx, &resume)
            .head
            .header("X-Nchan-Gap")
            .is_some()
    };
    nginx.reload();
    wait_until("the hand-over", || nginx.processes() == nginx.workers());
    assert!(!is_told());
    terminate(&postgres, "listener");
    nginx.wait_for_log("a gap in");
    assert!(is_told());
}

fn a_key_whose_delete_may_have_been_missed_makes_a_gap() {
    let postgres = Postgres::start();
    let nginx = postgres.config("").start();
    let publish = |body: &str| {
        let request = Request::post("/pub?id=a", body).header("Idempotency-Key", "k");
        nginx.request(request).text()
    };
    let first = publish("one");
    terminate(&postgres, "listener");
    nginx.wait_for_log("a gap in");
    let mut subscriber = subscribe_when_up(&nginx, &Request::get("/sub?id=a"));
    let id = nginx.publish("/pub?id=a", "two").last_message_id;
    subscriber.expect(["two"]);
    assert_eq!(publish("maybe new").lines().last(), first.lines().last());
    subscriber.expect_end();
    let (mut subscriber, is_told) = resume(&nginx, "a", &id);
    assert!(is_told);
    nginx.publish("/pub?id=a", "three");
    subscriber.expect(["three"]);
}

fn a_terminated_publisher_leaves_them_alone() {
    let postgres = Postgres::start();
    let nginx = postgres.config("").workers(1).start();
    let mut subscribers = subscribers(&nginx);
    terminate(&postgres, "publisher");
    nginx.wait_for_log("the publisher has lost");
    nginx.publish("/pub?id=a", "after");
    subscribers[0].expect(["after"]);
}

fn publishers_get_503_until_a_restart_is_over() {
    let postgres = Postgres::start();
    let nginx = postgres.config("").start();
    for how in [Signal::INT, Signal::QUIT] {
        let subscribers = subscribers(&nginx);
        postgres.stop(how);
        assert_gap(&nginx, subscribers);
        nginx
            .request(Request::post("/pub?id=a", "lost"))
            .expect(503);
        nginx.request(Request::delete("/pub?id=a")).expect(503);
        nginx.request("/sub?id=a").expect(503);
        // At any other status, a browser would not try again.
        let stream = nginx.request(EventSource.of("a")).expect(200);
        assert_eq!(stream.text(), ":503: 503 Service Unavailable\n\n");
        postgres.run();
        assert_recovers(&postgres, &nginx);
        wait_until("both publishers", || {
            postgres.sessions("publisher").len() == 2
        });
        wait_until("a delete", || {
            nginx.request(Request::delete("/pub?id=a")).status == 200
        });
    }
}

fn nginx_starts_before_the_database() {
    let postgres = Postgres::new();
    let nginx = postgres.config("").start();
    nginx
        .request(Request::post("/pub?id=a", "lost"))
        .expect(503);
    nginx.wait_for_log("Connection refused");
    postgres.run();
    assert_recovers(&postgres, &nginx);
}

/// Keeps a server's processes stopped for as long as it lives.
struct Frozen(Vec<Pid>);

impl Drop for Frozen {
    fn drop(&mut self) {
        self.0.iter().for_each(|&pid| signal(pid, Signal::CONT));
    }
}

fn a_silent_database_is_found_out() {
    let postgres = Postgres::start();
    let nginx = postgres
        .config("nchan_postgres_ping_interval 200ms;")
        .workers(1)
        .start();
    let subscribers = subscribers(&nginx);
    let frozen = Frozen(
        [
            postgres.sessions("listener"),
            postgres.sessions("publisher"),
        ]
        .concat(),
    );
    frozen.0.iter().for_each(|&pid| signal(pid, Signal::STOP));
    nginx
        .request(Request::post("/pub?id=b", "lost"))
        .expect(503);
    assert_gap(&nginx, subscribers);
    nginx.wait_for_log("it does not answer");
    assert_recovers(&postgres, &nginx);
}

fn the_listening_workers_death_closes_the_subscribers() {
    let postgres = Postgres::start();
    let nginx = postgres.config("").start();
    let mut subscriber = nginx.subscribe_at(WebSocket, on(other_worker(&nginx)));
    nginx.publish("/pub?id=a", "before");
    subscriber.expect(["before"]);
    nginx.kill(listening_worker(&nginx));
    assert_gap(&nginx, vec![subscriber]);
    assert_recovers(&postgres, &nginx);
    wait_until("one listener", || postgres.sessions("listener").len() == 1);
}

fn another_workers_death_does_not() {
    let postgres = Postgres::start();
    let nginx = postgres.config("").start();
    let mut subscriber = nginx.subscribe_at(WebSocket, on(listening_worker(&nginx)));
    nginx.publish(
        Request::get("/pub?id=a").worker(other_worker(&nginx)),
        "before",
    );
    nginx.kill(other_worker(&nginx));
    nginx.publish(
        Request::get("/pub?id=a").worker(other_worker(&nginx)),
        "after",
    );
    subscriber.expect(["before", "after"]);
    nginx.subscribe(WebSocket, "a").expect(["before", "after"]);
}

fn full_memory_refuses_publishers_and_is_a_gap_for_notifications() {
    let postgres = Postgres::start();
    let config = postgres
        .config("")
        .http("nchan_shared_memory_size 1m; nchan_message_buffer_length 1000;");
    let (nginx, body) = (config.start(), letters(7000));
    let fill = || {
        let statuses = (0..1000).map(|_| nginx.request(Request::post("/pub?id=a", &body)).status);
        let stored = statuses.take_while(|&status| status != 507).count();
        assert_eq!(nginx.info("/pub?id=a").unwrap().messages, stored as u64);
        stored
    };
    fill();
    nginx.request(Request::delete("/pub?id=a")).expect(200);

    let stored = fill();
    let mut subscriber = nginx.subscribe(WebSocket, "a");
    subscriber.expect(vec![&body; stored]);
    postgres.query(format!("NOTIFY \"nchan:a\", '{body}'"));
    assert_gap(&nginx, vec![subscriber]);
    assert_recovers(&postgres, &nginx);
}

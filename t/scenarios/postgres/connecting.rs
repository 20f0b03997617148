//! Logging in, TLS, and the choice among servers.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use nchan_t::{Feature, Request, Signal, Suite, require, run};

use super::server::{PASSWORD, config};
use super::{Postgres, assert_works};

pub fn tests(suite: &mut Suite) {
    suite.test(a_unix_socket_and_keywords_work);
    suite.test(scram_refuses_a_wrong_password_which_is_not_logged);
    suite.test(tls_checks_what_sslmode_says);
    suite.test(certificates_are_loaded_with_the_configuration);
    suite.test(required_tls_never_falls_back);
    suite.test(a_client_certificate_logs_in);
    suite.test(channel_binding_is_used_and_can_be_required);
    suite.test(prefer_and_allow_fall_back_to_what_the_server_admits);
    suite.each(
        ["md5", "password"],
        older_password_methods_work_unless_ruled_out,
    );
    suite.test(options_override_the_rest_of_a_url);
    suite.test(every_address_of_a_name_is_tried);
    suite.test(a_role_that_may_only_listen_and_notify_works);
    suite.test(the_first_primary_is_used);
}

#[track_caller]
fn assert_refused(server: &str, reason: &str) {
    let nginx = config(server, "").workers(1).start();
    nginx
        .request(Request::post("/pub?id=a", "lost"))
        .expect(503);
    nginx.wait_for_log(reason);
    assert!(!nginx.log().contains(PASSWORD));
}

/// Makes a self-signed certificate for a name, with its key, and gives the file's path.
fn certificate(postgres: &Postgres, name: &str) -> String {
    let options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout -";
    let names = format!("-subj /CN={name} -addext subjectAltName=DNS:{name}");
    let pem = run(Command::new("openssl").args(options.split(' ').chain(names.split(' '))));
    postgres.write(&format!("{name}.pem"), &pem);
    let path = postgres.directory().join(format!("{name}.pem"));
    fs::write(&path, pem).unwrap();
    path.display().to_string()
}

/// A server that takes only TLS, with the certificates for `localhost` and `app`.
fn with_tls(method: &str) -> (Postgres, [String; 2]) {
    require(Feature::BackendTls);
    let postgres = Postgres::new();
    let certificates = ["localhost", "app"].map(|name| certificate(&postgres, name));
    let settings = "ssl = on\nssl_cert_file = 'localhost.pem'\nssl_key_file = 'localhost.pem'\nssl_ca_file = 'app.pem'";
    postgres.write("more.conf", settings);
    postgres.write(
        "pg_hba.conf",
        format!("local all admin trust\nhostssl all app 127.0.0.1/32 {method}"),
    );
    postgres.run();
    (postgres, certificates)
}

fn a_unix_socket_and_keywords_work() {
    let postgres = Postgres::start();
    let (directory, port) = (postgres.directory().display(), postgres.port());
    let server =
        format!("host={directory} port={port} dbname=postgres user=app password='{PASSWORD}'");
    assert_works(&postgres, &config(&server, "").start());
}

fn scram_refuses_a_wrong_password_which_is_not_logged() {
    let postgres = Postgres::start();
    let stored = postgres.query("SELECT rolpassword FROM pg_authid WHERE rolname = 'app'");
    assert!(stored.starts_with("SCRAM-SHA-256$"));
    let url = postgres.url().replace(PASSWORD, &format!("{PASSWORD}2"));
    assert_refused(&url, "password authentication failed");
}

fn tls_checks_what_sslmode_says() {
    let (postgres, [ours, other]) = with_tls("scram-sha-256");
    let (by_address, by_name) = (
        postgres.url(),
        postgres.url().replace("127.0.0.1", "localhost"),
    );
    for url in [
        format!("{by_name}?sslmode=verify-full&sslrootcert={ours}"),
        format!("{by_address}?sslmode=verify-ca&sslrootcert={ours}"),
        format!("{by_address}?sslmode=require"),
        by_address.clone(),
    ] {
        assert_works(&postgres, &config(&url, "").workers(1).start());
    }
    for (url, reason) in [
        (
            format!("{by_address}?sslmode=verify-full&sslrootcert={ours}"),
            "mismatch",
        ),
        (
            format!("{by_name}?sslmode=verify-full&sslrootcert={other}"),
            "certificate is not accepted",
        ),
        (
            format!("{by_name}?sslmode=verify-full"),
            "certificate is not accepted",
        ),
        (
            format!("{by_address}?sslmode=disable"),
            "no pg_hba.conf entry",
        ),
    ] {
        assert_refused(&url, reason);
    }
}

fn certificates_are_loaded_with_the_configuration() {
    require(Feature::BackendTls);
    let server = "host=127.0.0.1 port=$TEST_NGINX_CLOSED_PORT user=app sslrootcert=";
    config(&format!("{server}localhost.pem"), "")
        .check()
        .unwrap();
    let output = config(&format!("{server}missing.pem"), "")
        .check()
        .unwrap_err();
    assert!(output.contains("/missing.pem"), "{output}");
}

fn required_tls_never_falls_back() {
    require(Feature::BackendTls);
    let postgres = Postgres::start();
    assert_refused(
        &format!("{}?sslmode=require", postgres.url()),
        "does not support TLS",
    );
}

fn a_client_certificate_logs_in() {
    let (postgres, [_, app]) = with_tls("cert");
    let url = format!("{}?sslcert={app}&sslkey={app}", postgres.url());
    assert_works(&postgres, &config(&url, "").start());
}

fn channel_binding_is_used_and_can_be_required() {
    let (postgres, _) = with_tls("scram-sha-256");
    let bound = format!("{}?sslmode=require&channel_binding=require", postgres.url());
    assert_works(&postgres, &config(&bound, "").workers(1).start());

    admit(&postgres, "hostssl all app 127.0.0.1/32 password");
    assert_refused(&bound, "channel_binding=require needs");
    admit(&postgres, "hostnossl all app 127.0.0.1/32 scram-sha-256");
    let unencrypted = format!("{}?channel_binding=require", postgres.url());
    assert_refused(&unencrypted, "channel_binding=require needs");
}

/// Restarts the server with this line of `pg_hba.conf` for `app`.
fn admit(postgres: &Postgres, line: &str) {
    postgres.stop(Signal::INT);
    postgres.write("pg_hba.conf", format!("local all admin trust\n{line}"));
    postgres.run();
}

fn prefer_and_allow_fall_back_to_what_the_server_admits() {
    let (postgres, _) = with_tls("scram-sha-256");
    let url = |mode| format!("{}?sslmode={mode}", postgres.url());
    let works = |mode| assert_works(&postgres, &config(&url(mode), "").workers(1).start());
    works("allow");
    admit(&postgres, "hostnossl all app 127.0.0.1/32 scram-sha-256");
    works("allow");
    works("prefer");
    assert_refused(&url("require"), "no pg_hba.conf entry");
}

fn older_password_methods_work_unless_ruled_out(method: &str) {
    let postgres = Postgres::start();
    postgres.query(format!(
        "SET password_encryption TO md5; ALTER ROLE app PASSWORD '{PASSWORD}'"
    ));
    admit(&postgres, &format!("host all app 127.0.0.1/32 {method}"));
    assert_works(&postgres, &postgres.config("").workers(1).start());
    let strict = format!("{}?require_auth=scram-sha-256", postgres.url());
    assert_refused(&strict, &format!("does not allow its method, {method}"));
}

fn options_override_the_rest_of_a_url() {
    let (other, postgres) = (Postgres::start(), Postgres::start());
    let (directory, port) = (postgres.directory().display(), postgres.port());
    let idle = "gssencmode=disable&client_encoding=LATIN1&keepalives_idle=9&sslcompression=0";
    let url = format!("{}?host={directory}&port={port}&{idle}", other.url());
    assert_works(&postgres, &config(&url, "").start());
}

fn every_address_of_a_name_is_tried() {
    let postgres = Postgres::start();
    // The kernel accepts connections to this one, and then nothing answers.
    let _silent = TcpListener::bind(("127.0.0.2", postgres.port())).unwrap();
    let hosts = postgres.directory().join("hosts");
    fs::write(&hosts, "127.0.0.2 db.test\n127.0.0.1 db.test\n").unwrap();
    let url = postgres.url().replace("127.0.0.1", "db.test") + "?connect_timeout=1";
    let nginx = config(&url, "")
        // The wrapper can crash if two threads are the first to read its file. So the master reads it.
        .http("upstream unused { server db.test; }")
        .env("LD_PRELOAD", "libnss_wrapper.so")
        .env("NSS_WRAPPER_HOSTS", hosts.to_str().unwrap())
        .start();
    nginx.wait_for_log("at 127.0.0.2");
    assert_works(&postgres, &nginx);
}

fn a_role_that_may_only_listen_and_notify_works() {
    let postgres = Postgres::start();
    postgres.query(
        "ALTER ROLE app SET default_transaction_read_only TO on;
        REVOKE EXECUTE ON FUNCTION pg_notify, set_config, pg_backend_pid FROM PUBLIC",
    );
    let nginx = postgres.config("").workers(1).start();
    assert_works(&postgres, &nginx);
    let text = r"it's \'; a --";
    nginx.publish("/pub?id=b", text);
    assert_eq!(nginx.request("/poll?id=b").expect(200).text(), text);
    let writable = format!("{}?target_session_attrs=read-write", postgres.url());
    assert_refused(&writable, "target_session_attrs");
}

fn the_first_primary_is_used() {
    let (standby, primary) = (Postgres::new(), Postgres::start());
    standby.write("standby.signal", "");
    standby.run();
    assert_refused(&standby.url(), "standby");
    let others = [&standby, &primary].map(|it| format!("nchan_postgres_server {};", it.url()));
    let closed = "host=127.0.0.1 port=$TEST_NGINX_CLOSED_PORT user=app";
    assert_works(&primary, &config(closed, &others.concat()).start());
}

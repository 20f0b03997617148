//! A test's nginx configuration, and the directory and ports that it runs in.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::{env, thread};

use tempfile::TempDir;

use crate::features::{has_http2_directive, is_ignoring};
use crate::{Feature, Nginx, Port, note, repository, run};

/// The two locations that most tests need. A subscriber may name several channels: `?id=a,b`.
pub const PUBSUB: &str = "
    location = /pub {
        nchan_publisher;
        nchan_channel_id $arg_id;
        nchan_channel_id_split_delimiter ,;
    }
    location = /sub {
        nchan_subscriber;
        nchan_channel_id $arg_id;
        nchan_channel_id_split_delimiter ,;
    }
    location = /raw {
        nchan_subscriber http-raw-stream;
        nchan_channel_id $arg_id;
        nchan_channel_id_split_delimiter ,;
    }
    location = /poll {
        nchan_subscriber intervalpoll;
        nchan_channel_id $arg_id;
        nchan_channel_id_split_delimiter ,;
    }
";

/// What a test adds to the harness's own configuration. Every method appends.
///
/// In the text, `$TEST_NGINX_SERVER_PORT` becomes the plain port, `$TEST_NGINX_SERVER_ROOT` nginx's
/// directory, and `$TEST_NGINX_CLOSED_PORT` a port that refuses connections.
#[derive(Clone)]
pub struct Config {
    main: String,
    events: String,
    http: String,
    server: String,
    listen: String,
    files: Vec<(PathBuf, Vec<u8>)>,
    pub(crate) workers: usize,
    environment: Vec<(String, String)>,
    is_c_nchan: bool,
    pub(crate) is_daemon: bool,
    is_unprivileged: bool,
    module: Option<PathBuf>,
    connections: usize,
    wrapper: Vec<String>,
}

impl Config {
    /// Two workers, and `server` inside the server block.
    pub fn new(server: impl AsRef<str>) -> Self {
        Self {
            main: String::new(),
            events: String::new(),
            http: String::new(),
            server: server.as_ref().into(),
            listen: String::new(),
            files: Vec::new(),
            workers: 2,
            environment: Vec::new(),
            is_c_nchan: false,
            is_daemon: false,
            is_unprivileged: false,
            module: None,
            connections: 1024,
            wrapper: Vec::new(),
        }
    }

    /// [`PUBSUB`], with directives in each of its locations, for those that a server cannot hold.
    pub fn pubsub_with(directives: &str) -> Self {
        Self::new(PUBSUB.replace('}', &format!("{directives} }}")))
    }

    /// An example from `nginx-conf/`, moved to the test's port. It answers for the host `localhost`.
    pub fn example(name: &str) -> Self {
        Self::example_with(name, &[])
    }

    /// An example, with each text replaced by another, such as the address of its application.
    pub fn example_with(name: &str, replacements: &[(&str, &str)]) -> Self {
        let mut text = fs::read_to_string(repository().join("nginx-conf").join(name)).unwrap();
        let port = ("127.0.0.1:8080", "127.0.0.1:$TEST_NGINX_SERVER_PORT");
        for (old, new) in replacements.iter().chain([&port]) {
            assert!(text.contains(old), "{name} lacks {old}");
            text = text.replace(old, new);
        }
        Self::new("").http(text)
    }

    pub fn server(mut self, text: impl AsRef<str>) -> Self {
        self.server.extend(["\n", text.as_ref()]);
        self
    }

    pub fn http(mut self, text: impl AsRef<str>) -> Self {
        self.http.extend(["\n", text.as_ref()]);
        self
    }

    pub fn main(mut self, text: impl AsRef<str>) -> Self {
        self.main.extend(["\n", text.as_ref()]);
        self
    }

    /// Adds parameters, such as `sndbuf=16k`, to each `listen`. With `proxy_protocol`, the
    /// harness's clients send that header.
    pub fn listen(mut self, parameters: &str) -> Self {
        self.listen.extend([" ", parameters]);
        self
    }

    /// Puts a file in nginx's directory. One named `nginx.conf` replaces the harness's.
    pub fn file(mut self, path: impl Into<PathBuf>, content: impl Into<Vec<u8>>) -> Self {
        self.files.push((path.into(), content.into()));
        self
    }

    pub fn workers(mut self, count: usize) -> Self {
        self.workers = count;
        self
    }

    /// Sets a variable for the master and its workers.
    pub fn env(mut self, name: &str, value: impl Into<String>) -> Self {
        self.environment.push((name.into(), value.into()));
        self.main(format!("env {name};"))
    }

    /// Runs Debian's nginx with C nchan instead, to stand beside the module under test.
    pub fn c_nchan(mut self) -> Self {
        self.is_c_nchan = true;
        self
    }

    /// Runs nginx as a daemon, as only that can be upgraded on the fly.
    pub fn daemon(mut self) -> Self {
        self.is_daemon = true;
        self
    }

    /// If the tests run as root, the workers run as nginx's default user.
    pub fn unprivileged(mut self) -> Self {
        self.is_unprivileged = true;
        self
    }

    /// Loads this code in place of the module under test.
    pub fn with_module(mut self, code: Vec<u8>) -> Self {
        self.module = Some("module.so".into());
        self.file("module.so", code)
    }

    pub fn events(mut self, text: impl AsRef<str>) -> Self {
        self.events.extend(["\n", text.as_ref()]);
        self
    }

    /// Sets `worker_connections`.
    pub fn connections(mut self, count: usize) -> Self {
        self.connections = count;
        self
    }

    /// Runs nginx through a command, which starts in nginx's directory and has to `exec` it.
    pub fn wrapper(mut self, words: &[&str]) -> Self {
        self.wrapper.extend(words.iter().map(|&word| word.into()));
        self
    }

    #[track_caller]
    pub fn start(&self) -> Nginx {
        let nginx = self.spawn();
        nginx.wait_for_workers(self.workers, &[]);
        nginx
    }

    /// Starts nginx without waiting for its workers, which would mean connecting to each.
    pub fn spawn(&self) -> Nginx {
        Nginx::spawn(self)
    }

    /// Runs `nginx -t`, and returns its output as `Ok` if it accepts the configuration.
    #[track_caller]
    pub fn check(&self) -> Result<String, String> {
        let sandbox = Sandbox::new(self);
        let status = sandbox.command(self).arg("-t").status().unwrap();
        match status.code() {
            Some(0) => Ok(sandbox.log()),
            Some(1) => Err(sandbox.log()),
            _ => panic!("nginx -t ended with {status}"),
        }
    }
}

/// Where one nginx lives. A failed test leaves the directory behind, and shows the end of the log.
pub(crate) struct Sandbox {
    directory: TempDir,
    pub plain: Port,
    pub tls: Port,
    pub h2c: Port,
    pub has_proxy_protocol: bool,
    closed: Port,
}

impl Sandbox {
    pub fn new(config: &Config) -> Self {
        let sandbox = Self {
            directory: TempDir::with_prefix("nchan-t-").unwrap(),
            plain: Port::reserve(),
            tls: Port::reserve(),
            h2c: Port::reserve(),
            has_proxy_protocol: config.listen.contains("proxy_protocol"),
            closed: Port::reserve(),
        };
        fs::write(sandbox.path("localhost.pem"), &*CERTIFICATE).unwrap();
        // As on a machine where nginx has run before. In a new one, it waits for the next second.
        fs::create_dir_all(sandbox.path("body/nchan-clock-0")).unwrap();
        sandbox.write(config);
        sandbox
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write(&self, config: &Config) {
        let Config {
            main,
            events,
            http,
            server,
            listen,
            workers,
            connections,
            ..
        } = config;
        let module = match config.is_c_nchan {
            true => "/usr/lib/nginx/modules/ngx_nchan_module.so".into(),
            false => config.module.clone().unwrap_or_else(module),
        };
        let root = self.directory.path().display();
        let [plain, tls, h2c] = [&self.plain, &self.tls, &self.h2c].map(Port::address);
        // Root's workers would otherwise run as nobody, who cannot enter the directory.
        let is_root = rustix::process::geteuid().is_root();
        let user = if is_root && !config.is_unprivileged {
            "user root;"
        } else {
            ""
        };
        let daemon = if config.is_daemon { "on" } else { "off" };
        let (mut protocols, mut listeners, mut pid_listeners) =
            <(String, String, String)>::default();
        let mut http2 = "";
        if Feature::Http2.is_present() {
            match has_http2_directive() && !config.is_c_nchan {
                true => protocols += "http2 on;",
                false => http2 = "http2",
            }
            listeners += &format!("listen {h2c} reuseport {http2}{listen};");
        }
        if Feature::Ssl.is_present() {
            protocols += "ssl_certificate localhost.pem; ssl_certificate_key localhost.pem;";
            listeners += &format!("listen {tls} reuseport default_server ssl {http2}{listen};");
            pid_listeners += &format!("listen {tls};");
        }
        let text = format!(
            "load_module {module:?};
{user}
daemon {daemon};
worker_processes {workers};
pid nginx.pid;
error_log stderr notice;
{main}
events {{ worker_connections {connections}; {events} }}
http {{
access_log access.log;
client_body_temp_path body;
proxy_temp_path proxy;
fastcgi_temp_path fastcgi;
scgi_temp_path scgi;
uwsgi_temp_path uwsgi;
{protocols}
{http}
server {{
listen {plain} reuseport default_server{listen};
{listeners}
listen unix:{root}/nginx.sock{listen};
{server}
}}
server {{
listen {plain};
{pid_listeners}
server_name pid;
access_log off;
return 200 $pid;
}}
}}
"
        );
        let closed = self.closed.address().port();
        let text = text
            .replace("$TEST_NGINX_SERVER_PORT", &plain.port().to_string())
            .replace("$TEST_NGINX_CLOSED_PORT", &closed.to_string())
            .replace("$TEST_NGINX_SERVER_ROOT", &root.to_string());
        fs::write(self.path("nginx.conf"), text).unwrap();
        for (name, content) in &config.files {
            let path = self.path(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
    }

    /// nginx's command line. Its stderr is the log, so that panics and a wrapper's reports are too.
    pub fn command(&self, config: &Config) -> Command {
        let wrapper = env::var("TEST_NGINX_WRAPPER").unwrap_or_default();
        let mut words: Vec<PathBuf> = config.wrapper.iter().map(Into::into).collect();
        words.extend(wrapper.split_whitespace().map(Into::into));
        words.push(binary());
        if config.is_c_nchan {
            words = vec!["/usr/sbin/nginx".into()];
        }
        let mut options = File::options();
        let log = options.create(true).append(true);
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .args(["-c", "nginx.conf", "-e", "stderr", "-p"])
            .arg(self.path(""))
            .current_dir(self.path(""))
            .envs(config.environment.clone())
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log.open(self.path("error.log")).unwrap());
        command
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path("error.log")).unwrap_or_default()).into()
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if thread::panicking() && !is_ignoring() {
            self.directory.disable_cleanup(true);
            let log = self.log();
            let worth_showing = |line: &&str| !line.contains("[notice]");
            let lines: Vec<_> = log.lines().filter(worth_showing).collect();
            note(format_args!("{} ends:", self.path("error.log").display()));
            for line in &lines[lines.len().saturating_sub(15)..] {
                note(format_args!("  {line:.400}"));
            }
        }
    }
}

pub(crate) fn binary() -> PathBuf {
    setting("TEST_NGINX_BINARY", "target/nginx")
}

/// The module under test.
pub fn module() -> PathBuf {
    setting("TEST_NGINX_MODULE", "target/ngx_nchan_module.so")
}

/// The file that a variable names, relative to the repository.
fn setting(variable: &str, default: &str) -> PathBuf {
    let path = repository().join(env::var(variable).unwrap_or(default.into()));
    let advice = format!("run scripts/build, or set {variable}");
    assert!(path.exists(), "{path:?} is missing: {advice}");
    path
}

/// A key and a self-signed certificate for localhost, in PEM.
pub(crate) static CERTIFICATE: LazyLock<String> = LazyLock::new(|| {
    let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout - \
                     -subj /CN=localhost -addext subjectAltName=DNS:localhost,IP:127.0.0.1";
    run(Command::new("openssl").args(arguments.split_whitespace()))
});

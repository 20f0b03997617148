//! The configuration files of nginx, NATS and Sockudo.

use std::net::SocketAddr;
use std::path::Path;

use crate::ports::{CERTIFICATE, Ports};
use crate::postgres;
use crate::rows::{OPEN_FILES, Row};
use crate::wire::pusher::{APP_ID, APP_KEY, APP_SECRET};
use crate::wire::{Publishing, Transport};

/// What a public site has in its `server`. The balancer is the generator, and the publishers share
/// its address.
const SITE: &str = "set_real_ip_from 127.0.0.1; real_ip_header X-Forwarded-For;
        limit_conn clients 100; gzip on;";

/// Without a `module`, `/pub` accepts messages and does nothing with them, and `/sub` answers at once.
pub fn nginx(
    row: &Row,
    ports: Ports,
    module: Option<&Path>,
    backend: SocketAddr,
    extra: &str,
) -> String {
    let Ports { publish, subscribe } = ports;
    let (load_module, http, locations) = match module {
        Some(path) => {
            let upstream = if row.redis {
                format!("upstream redis {{ nchan_redis_server {backend}; }}")
            } else if row.uses_postgres() {
                let url = postgres::url(backend);
                format!("upstream db {{ nchan_postgres_server {url}; }} nchan_postgres_pass db;")
            } else if row.storage {
                "nchan_storage_path storage;".into()
            } else {
                String::new()
            };
            let http = format!("nchan_shared_memory_size 512m; {upstream} {extra}");
            (
                format!("load_module \"{}\";", path.display()),
                http,
                endpoints(row),
            )
        }
        None => (
            String::new(),
            String::new(),
            // `return` would skip the phases of `limit_conn` and the like.
            format!(
                "location = /pub {{ return 202; }} location {} {{ empty_gif; }}",
                locations(row)[1]
            ),
        ),
    };
    let workers = row.workers;
    let access_log = if row.access_log { "access.log" } else { "off" };
    let (zone, site) = if row.site {
        (
            "limit_conn_zone $binary_remote_addr zone=clients:10m;",
            SITE,
        )
    } else {
        ("", "")
    };
    let (ssl, certificate) = if row.tls {
        (
            "ssl",
            format!("ssl_certificate {CERTIFICATE}; ssl_certificate_key {CERTIFICATE};"),
        )
    } else {
        ("", String::new())
    };
    let http2 = if row.transport == Transport::Http2 {
        "http2"
    } else {
        ""
    };
    // `reuseport` spreads the connections over the workers. The hooks' application is nginx
    // itself, behind a proxy, because C nchan crashes on a hook that is answered locally.
    format!(
        r#"{load_module}
daemon off;
pid nginx.pid;
error_log stderr;
worker_processes {workers};
events {{ worker_connections {OPEN_FILES}; }}
http {{
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    scgi_temp_path temp; uwsgi_temp_path temp;
    upstream application {{ server {publish}; keepalive 64; }}
    {zone}
    {http}
    server {{
        listen {publish} reuseport backlog=4096;
        listen {subscribe} reuseport backlog=4096 {ssl} {http2};
        ssl_protocols TLSv1.3;
        {certificate}
        {site}
        access_log {access_log};
        keepalive_requests 1000000000;
        location = /ping {{ return 204; }}
        location = /application/allow {{ access_log off; return 204; }}
        location = /application/unchanged {{ access_log off; return 304; }}
        location /hook/ {{
            proxy_pass http://application/application/;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
        }}
        {locations}
    }}
}}
"#
    )
}

/// For publishers and for subscribers.
fn locations(row: &Row) -> [&'static str; 2] {
    if row.site {
        ["~ ^/pub(/.*)?$", "~ ^/sub(/.*)?$"]
    } else {
        ["= /pub", "= /sub"]
    }
}

fn endpoints(row: &Row) -> String {
    let Row {
        buffer,
        publisher_config,
        subscriber_config,
        ..
    } = row;
    if row.is_pusher() {
        return format!(
            "location /app {{
                nchan_pusher; nchan_pusher_app {APP_ID} key={APP_KEY} secret={APP_SECRET};
                {publisher_config}
            }}"
        );
    }
    let transports = match row.transport {
        Transport::RawStream => "http-raw-stream",
        Transport::IntervalPoll => "intervalpoll",
        _ => "",
    };
    let redis = if row.redis {
        "nchan_redis_pass redis;"
    } else {
        ""
    };
    let multiplex = if row.channels_each > 1 {
        "nchan_channel_id_split_delimiter \",\"; nchan_max_channel_id_length 4096;"
    } else {
        ""
    };
    let [publish, subscribe] = locations(row);
    let batch = match row.publishing {
        Publishing::Batch => format!(
            "location = /batch {{
                nchan_batch_publisher; nchan_channel_id $nchan_command_channel;
                nchan_message_buffer_length {buffer}; {redis} {publisher_config}
            }}"
        ),
        _ => String::new(),
    };
    let commands =
        match row.transport == Transport::Commands || row.publishing == Publishing::Commands {
            true => format!(
                "location = /commands {{
                nchan_websocket_commands subscribe publish; nchan_channel_id $nchan_command_channel;
                nchan_message_buffer_length {buffer};
            }}"
            ),
            false => String::new(),
        };
    let token = row.token.map_or("", |it| &it.credentials().directive);
    format!(
        "{batch} {commands}
        location {publish} {{
            nchan_publisher; nchan_channel_id $arg_id; nchan_message_buffer_length {buffer};
            {redis} {publisher_config}
        }}
        location {subscribe} {{
            nchan_subscriber {transports}; nchan_channel_id $arg_id;
            {redis} {multiplex} {token} {subscriber_config}
        }}"
    )
}

/// It keeps everything in its own memory, and has no limit that a row would reach.
pub fn sockudo(address: SocketAddr) -> String {
    let (host, port) = (address.ip(), address.port());
    format!(
        r#"{{
  "host": "{host}", "port": {port}, "shutdown_grace_period": 0, "websocket_max_payload_kb": 128,
  "adapter": {{ "driver": "local" }}, "cache": {{ "driver": "memory" }}, "queue": {{ "driver": "memory" }},
  "rate_limiter": {{ "enabled": false, "driver": "memory" }},
  "metrics": {{ "enabled": false, "host": "{host}" }},
  "event_limits": {{ "max_payload_in_kb": 128 }},
  "app_manager": {{ "driver": "memory", "array": {{ "apps": [{{
    "id": "{APP_ID}", "key": "{APP_KEY}", "secret": "{APP_SECRET}", "enabled": true,
    "policy": {{ "limits": {{ "max_connections": {OPEN_FILES}, "max_event_payload_in_kb": 128 }} }}
  }}] }} }}
}}"#
    )
}

/// All clients use the WebSocket listener, on `subscribe`; NATS insists on a plain one too.
pub fn nats(Ports { publish, subscribe }: Ports) -> String {
    format!("listen: \"{publish}\"\nwebsocket {{ listen: \"{subscribe}\", no_tls: true }}\n")
}

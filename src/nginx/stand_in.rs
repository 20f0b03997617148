//! A request rebuilt from a snapshot, on a connection of its own that leads nowhere.
//!
//! It stands in for a request that was freed, and runs hooks that must outlive their client or that
//! would pile up in the pool of a long-lived request.

use std::cell::OnceCell;
use std::ops::Deref;
use std::ptr::{self, NonNull};

use nginx_sys::*;

use super::snapshot::Snapshot;
use super::{Local, Request, allocated, bits, stats};

/// Variables that are read from the socket or its TLS session.
const OF_THE_SOCKET: &[&str] = &[
    "ssl_",
    "https",
    "scheme",
    "server_addr",
    "server_port",
    "proxy_protocol_",
    "tcpinfo_",
];
static OF_THE_SOCKET_INDEXES: Local<OnceCell<Vec<usize>>> = Local::new(OnceCell::new());

/// All that nginx expects to find around a request.
struct Shell {
    connection: ngx_connection_t,
    read: ngx_event_t,
    write: ngx_event_t,
    log: ngx_log_t,
    log_context: ngx_http_log_ctx_t,
    http: ngx_http_connection_t,
    buffer: ngx_buf_t,
    address: ngx_sockaddr_t,
}

pub struct StandIn {
    request: NonNull<ngx_http_request_t>,
    shell: NonNull<Shell>,
}

impl StandIn {
    /// A copy of `request` that owes nothing to its client.
    pub fn of(request: &Request) -> Self {
        // SAFETY: the connection is live until the copy has been cut loose from it.
        let stand_in = unsafe { Self::borrowing(&Snapshot::take(request), request.connection()) };
        stand_in.cut_loose();
        stand_in
    }

    /// # Safety
    ///
    /// `client` stays open until the result is dropped or cut loose.
    pub(super) unsafe fn borrowing(snapshot: &Snapshot, client: *const ngx_connection_t) -> Self {
        // SAFETY: these C structs are valid when zeroed, and are wired up as nginx does for an
        // accepted connection. The shell stays where it is until `drop`.
        let stand_in = unsafe {
            let shell = NonNull::from(Box::leak(Box::new(std::mem::zeroed::<Shell>())));
            let (parts, client) = (shell.as_ptr(), &*client);
            let connection = &raw mut (*parts).connection;
            let log = &raw mut (*parts).log;

            *log = ngx_log_t {
                data: (&raw mut (*parts).log_context).cast(),
                action: ptr::null_mut(),
                ..*client.log
            };
            (*parts).log_context.connection = connection;
            for event in [&mut (*parts).read, &mut (*parts).write] {
                (event.data, event.log) = (connection.cast(), log);
                event.handler = Some(ngx_http_empty_handler);
                // So that nobody tries to add them to epoll.
                event.set_active(1);
            }
            (*parts).write.set_write(1);
            (*parts).write.set_ready(1);
            let server = *snapshot.server_conf().add(ngx_http_core_module.ctx_index);
            (*parts).http.conf_ctx = (*server.cast::<ngx_http_core_srv_conf_t>()).ctx;

            macro_rules! borrow { ($($field:ident),*) => { $((*connection).$field = client.$field;)* } }
            borrow!(
                fd,
                type_,
                listening,
                number,
                requests,
                start_time,
                sent,
                proxy_protocol
            );
            borrow!(sockaddr, socklen, addr_text, local_sockaddr, local_socklen);
            #[cfg(any(ngx_feature = "ssl", ngx_feature = "compat"))]
            borrow!(ssl);
            (*connection).data = (&raw mut (*parts).http).cast();
            (*connection).read = &raw mut (*parts).read;
            (*connection).write = &raw mut (*parts).write;
            (*connection).buffer = &raw mut (*parts).buffer;
            (*connection).log = log;
            (*connection).set_timedout(client.timedout());
            (*connection).set_tcp_nodelay(ngx_connection_tcp_nodelay_e_NGX_TCP_NODELAY_DISABLED);

            let request = allocated(ngx_http_create_request(connection));
            (*connection).requests -= 1;
            (*connection).data = request.cast();
            (*connection).pool = (*request).pool;
            (*request).write_event_handler = Some(ngx_http_request_empty_handler);
            Self {
                request: NonNull::new_unchecked(request),
                shell,
            }
        };
        stats::REQUESTS.add(-1);
        stats::READING.add(-1);
        stand_in.set(bits::STAT_READING, 0);
        stand_in.set(bits::LOGGED, 1);
        // Whatever befalls a subrequest, nginx must not try to close this connection.
        stand_in.set(bits::BLOCKED, 1);
        snapshot.restore(&stand_in);
        stand_in
    }

    fn cut_loose(&self) {
        self.settle_variables(
            OF_THE_SOCKET_INDEXES.get_or_init(|| self.variables_named(OF_THE_SOCKET)),
        );
        // SAFETY: the shell is ours, and the client's address is still there to be copied.
        unsafe {
            let Shell {
                connection,
                address,
                ..
            } = &mut *self.shell.as_ptr();
            let len = (connection.socklen as usize).min(size_of::<ngx_sockaddr_t>());
            let copy = ptr::from_mut(address);
            copy.cast::<u8>()
                .copy_from_nonoverlapping(connection.sockaddr.cast(), len);
            connection.sockaddr = copy.cast();
            connection.addr_text = self.copy(self.text(connection.addr_text));
            connection.local_sockaddr = (*connection.listening).sockaddr;
            connection.local_socklen = (*connection.listening).socklen;
            connection.proxy_protocol = ptr::null_mut();
            connection.fd = -1;
            connection.set_timedout(0);
            #[cfg(any(ngx_feature = "ssl", ngx_feature = "compat"))]
            {
                connection.ssl = ptr::null_mut();
            }
        }
    }

    /// Frees it, and has nginx write the access log as for the request that it stands for.
    pub(super) fn log_and_free(self, is_complete: bool) {
        self.set(bits::LOGGED, 0);
        self.set(bits::REQUEST_COMPLETE, is_complete.into());
    }
}

impl Deref for StandIn {
    type Target = Request;

    fn deref(&self) -> &Request {
        // SAFETY: only `drop` frees it.
        unsafe { Request::from_raw(self.request.as_ptr()) }
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        // SAFETY: the request is live. Once it is freed, only a timer or a posted event can still
        // refer to the shell.
        unsafe {
            ngx_http_free_request(self.request.as_ptr(), 0);
            let mut shell = Box::from_raw(self.shell.as_ptr());
            for event in [&mut shell.read, &mut shell.write] {
                if event.timer_set() != 0 {
                    ngx_del_timer(event);
                }
                if event.posted() != 0 {
                    ngx_delete_posted_event(event);
                }
            }
        }
    }
}

//! Connections in memory, which can be cut, stalled and delayed.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use nchan_backend::{Address, Stream, Task, Tls};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::world::World;

type Accept = Rc<dyn Fn(Socket)>;

pub struct Network {
    world: Rc<World>,
    listeners: RefCell<BTreeMap<Address, Accept>>,
    routes: RefCell<BTreeMap<(String, Address), Rc<Route>>>,
}

impl Network {
    pub fn new(world: &Rc<World>) -> Rc<Self> {
        let network = Rc::new(Self {
            world: world.clone(),
            listeners: RefCell::default(),
            routes: RefCell::default(),
        });
        let this = network.clone();
        world.at_end(move || drop(this.listeners.take()));
        network
    }

    /// Has `accept` take the address's new connections, in place of whatever took them before.
    pub fn listen(&self, address: &Address, accept: impl Fn(Socket) + 'static) {
        self.listeners
            .borrow_mut()
            .insert(address.clone(), Rc::new(accept));
    }

    /// Refuses new connections to the address.
    pub fn unlisten(&self, address: &Address) {
        self.listeners.borrow_mut().remove(address);
    }

    /// The way from the machine named `from` to an address.
    pub fn route(&self, from: &str, to: &Address) -> Rc<Route> {
        let mut routes = self.routes.borrow_mut();
        routes.entry((from.into(), to.clone())).or_default().clone()
    }

    pub async fn connect(&self, from: &str, to: &Address) -> io::Result<Socket> {
        let route = self.route(from, to);
        self.world.sleep(2 * route.latency()).await;
        poll_fn(|cx| route.poll_open(cx)).await;
        let accept = self.listeners.borrow().get(to).cloned();
        let accept = accept.filter(|_| !route.is_cut.get());
        let accept = accept.ok_or(ErrorKind::ConnectionRefused)?;
        let [up, down] = [(); 2].map(|()| Rc::<Pipe>::default());
        let mut pipes = route.pipes.borrow_mut();
        pipes.retain(|pipe| pipe.strong_count() > 0);
        pipes.extend([&up, &down].map(Rc::downgrade));
        drop(pipes);
        let socket = |incoming: &Rc<Pipe>, outgoing: &Rc<Pipe>| Socket {
            world: self.world.clone(),
            route: route.clone(),
            incoming: incoming.clone(),
            outgoing: outgoing.clone(),
            arrival: RefCell::default(),
        };
        accept(socket(&up, &down));
        Ok(socket(&down, &up))
    }
}

/// All connections from one machine to one address.
#[derive(Default)]
pub struct Route {
    is_cut: Cell<bool>,
    is_stalled: Cell<bool>,
    delay: Cell<Duration>,
    pipes: RefCell<Vec<Weak<Pipe>>>,
    /// Tasks that wait for a stall to end.
    stalled: RefCell<Vec<Waker>>,
}

impl Route {
    /// Breaks its connections, with the loss of what is on its way. New ones can be made.
    pub fn reset(&self) {
        for pipe in self.pipes.take().iter().filter_map(Weak::upgrade) {
            pipe.chunks.take();
            pipe.close();
        }
    }

    /// Breaks its connections, and refuses new ones until it is mended.
    pub fn cut(&self) {
        self.refuse_new();
        self.reset();
    }

    /// Refuses new connections until it is mended.
    pub fn refuse_new(&self) {
        self.is_cut.set(true);
    }

    /// Holds everything up in both directions, closes too, until it is mended.
    pub fn stall(&self) {
        self.is_stalled.set(true);
    }

    /// Adds to the time that bytes take each way, until it is mended.
    pub fn delay(&self, delay: Duration) {
        self.delay.set(delay);
    }

    pub fn mend(&self) {
        self.is_cut.set(false);
        self.is_stalled.set(false);
        self.delay.take();
        self.stalled.take().into_iter().for_each(Waker::wake);
    }

    fn latency(&self) -> Duration {
        Duration::from_micros(100) + self.delay.get()
    }

    fn poll_open(&self, cx: &Context) -> Poll<()> {
        if !self.is_stalled.get() {
            return Poll::Ready(());
        }
        self.stalled.borrow_mut().push(cx.waker().clone());
        Poll::Pending
    }
}

/// One direction of a connection.
#[derive(Default)]
struct Pipe {
    /// Bytes, and when they arrive.
    chunks: RefCell<VecDeque<(Duration, Vec<u8>)>>,
    is_closed: Cell<bool>,
    reader: RefCell<Option<Waker>>,
}

impl Pipe {
    fn wake(&self) {
        self.reader.take().into_iter().for_each(Waker::wake);
    }

    fn close(&self) {
        self.is_closed.set(true);
        self.wake();
    }
}

/// One end of a connection. Writes never wait, and what was written still arrives after a close.
pub struct Socket {
    world: Rc<World>,
    route: Rc<Route>,
    incoming: Rc<Pipe>,
    outgoing: Rc<Pipe>,
    /// The wait for the next chunk.
    arrival: RefCell<Option<Task<'static, ()>>>,
}

impl Socket {
    pub fn send(&self, bytes: Vec<u8>) {
        if !self.outgoing.is_closed.get() && !bytes.is_empty() {
            let due = self.world.now() + self.route.latency();
            self.outgoing.chunks.borrow_mut().push_back((due, bytes));
            self.outgoing.wake();
        }
    }

    /// The bytes of the other end's next write; `None` once it has closed.
    pub async fn receive(&self) -> Option<Vec<u8>> {
        poll_fn(|cx| self.poll_receive(cx)).await
    }

    pub fn close(&self) {
        self.outgoing.close();
    }

    fn poll_receive(&self, cx: &mut Context) -> Poll<Option<Vec<u8>>> {
        self.incoming.reader.replace(Some(cx.waker().clone()));
        ready!(self.route.poll_open(cx));
        let mut chunks = self.incoming.chunks.borrow_mut();
        let Some(&(due, _)) = chunks.front() else {
            return match self.incoming.is_closed.get() {
                true => Poll::Ready(None),
                false => Poll::Pending,
            };
        };
        if due > self.world.now() {
            let mut arrival = Box::pin(self.world.sleep(due - self.world.now()));
            if arrival.as_mut().poll(cx).is_pending() {
                self.arrival.replace(Some(arrival));
                return Poll::Pending;
            }
        }
        Poll::Ready(chunks.pop_front().map(|chunk| chunk.1))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.close();
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if let Some(mut bytes) = ready!(self.poll_receive(cx)) {
            let rest = bytes.split_off(bytes.len().min(buffer.remaining()));
            buffer.put_slice(&bytes);
            if !rest.is_empty() {
                self.incoming
                    .chunks
                    .borrow_mut()
                    .push_front((Duration::ZERO, rest));
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.send(bytes.to_vec());
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        self.close();
        Poll::Ready(Ok(()))
    }
}

impl Stream for Socket {
    fn start_tls<'a>(&'a mut self, _: &'a Tls, _: &'a str) -> Task<'a, io::Result<()>> {
        Box::pin(async { Err(io::Error::other("the simulation has no TLS")) })
    }
}

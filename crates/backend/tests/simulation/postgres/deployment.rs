//! Servers, a primary with its standby, and clients.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use nchan_backend::postgres::{self, Format, Settings};
use nchan_backend::{Interest, RetentionOptions};

use super::database::Database;
use super::nginx::Nginx;
use crate::sim::{self, Ids, Model, Network, Route, Subscriber, World, ms};

pub const CHANNELS: [&str; 2] = ["a", "b"];
/// A message of this size takes two segments.
pub const LARGE: usize = 8100;

pub struct Deployment {
    pub world: Rc<World>,
    pub model: Rc<Model>,
    pub servers: Vec<Nginx>,
    pub databases: [Rc<Database>; 2],
    /// The index of the primary.
    pub primary: Cell<usize>,
    pub subscribers: Vec<Rc<Subscriber>>,
    pub format: Format,
    network: Rc<Network>,
    pub retention: RetentionOptions,
}

impl Deployment {
    /// There is a server for each of `settings`, which agree on the format.
    pub fn start(world: &Rc<World>, settings: Vec<Settings>, buffer_length: u32) -> Self {
        let network = Network::new(world);
        let databases = ["db0", "db1"].map(|host| Database::start(world, &network, host));
        let primary = world.below(2);
        databases[1 - primary].is_standby.set(true);
        let format = settings[0].format;
        let hosts = postgres::Server::parse("host=db0,db1 user=app", |_| Ok(None)).unwrap();
        let start = |(index, settings)| {
            let settings = Settings {
                servers: hosts.clone(),
                ..settings
            };
            Nginx::start(world, &network, &format!("n{index}"), settings)
        };
        Self {
            world: world.clone(),
            model: Model::new(world, Ids::Shared),
            servers: settings.into_iter().enumerate().map(start).collect(),
            databases,
            primary: Cell::new(primary),
            subscribers: Vec::new(),
            format,
            retention: RetentionOptions {
                buffer_length,
                timeout: 3600,
                ..RetentionOptions::default()
            },
            network,
        }
    }

    /// Gives each channel a subscriber that resumes on any server, and one that stays on the first.
    pub fn subscribe(&mut self) {
        let servers: Vec<_> = self.servers.iter().map(|it| it.server.clone()).collect();
        let interest = Interest {
            retention: self.retention,
            ..Interest::default()
        };
        for (channel, servers) in CHANNELS
            .into_iter()
            .flat_map(|it| [(it, &servers[..]), (it, &servers[..1])])
        {
            self.subscribers
                .push(sim::subscribe(&self.model, servers, channel, interest));
        }
    }

    pub fn database(&self) -> &Rc<Database> {
        &self.databases[self.primary.get()]
    }

    /// From a server to the primary.
    pub fn route(&self, nginx: &Nginx) -> Rc<Route> {
        self.network
            .route(&nginx.server.name, &self.database().address)
    }

    pub fn publish(
        &self,
        nginx: &Nginx,
        channel: &'static str,
        size: usize,
    ) -> impl Future<Output = bool> + use<> {
        let worker = nginx.server.any_worker().expect("a server has workers");
        sim::publish(&self.model, &worker, channel, size, self.retention)
    }

    pub fn publish_with_retries(&self, channel: &'static str) {
        let servers: Vec<_> = self.servers.iter().map(|it| it.server.clone()).collect();
        sim::publish_with_retries(&self.model, &servers, channel, self.retention);
    }

    /// A message from an application's NOTIFY. The model has it accepted by `nginx`.
    pub fn notify(&self, channel: &'static str, nginx: &Nginx) {
        let number = self.model.publishing(channel, "an application");
        let payload = match self.format {
            Format::Plain => format!("{number}"),
            Format::Segmented => format!("!{number}"),
        };
        self.database()
            .notify(0, &format!("nchan:{channel}"), &payload);
        self.model
            .answered(number, &nginx.server, Ok(Default::default()));
    }

    /// A few messages from anywhere: from an application's NOTIFY too, if `is_database_up`.
    pub fn make_traffic(&self, is_database_up: bool) {
        let world = &self.world;
        for _ in 0..world.below(4) {
            let (nginx, &channel) = (world.pick(&self.servers), world.pick(&CHANNELS));
            let is_segmented = self.format == Format::Segmented;
            if is_database_up && world.one_in(4) {
                self.notify(channel, nginx);
            } else {
                let size = if is_segmented && world.one_in(8) {
                    LARGE
                } else {
                    0
                };
                drop(self.publish(nginx, channel, size));
            }
        }
    }

    /// Panics if it takes longer than any sum of the backend's timeouts.
    pub async fn wait_until(&self, what: &str, mut condition: impl AsyncFnMut() -> bool) {
        let deadline = self.world.now() + Duration::from_secs(40);
        while !condition().await {
            assert!(self.world.now() < deadline, "waited in vain for {what}");
            self.world.sleep(ms(100)).await;
        }
    }

    /// Waits until every server takes messages and every subscriber gets new ones. Then nobody may
    /// lack a message without having been told.
    pub async fn settle(&self) {
        for nginx in &self.servers {
            for channel in CHANNELS {
                self.wait_until("a publish", async || self.publish(nginx, channel, 0).await)
                    .await;
            }
        }
        self.wait_until("all subscribers to get a new message", async || {
            let first = self.model.publishing("", "nobody");
            for channel in CHANNELS {
                self.publish(&self.servers[0], channel, 0).await;
            }
            self.world.sleep(ms(100)).await;
            self.subscribers
                .iter()
                .all(|it| it.messages().last() > Some(&first))
        })
        .await;
        // A publish from before may only just have made a gap. Those whom that has closed learn of
        // it when they resume, within this time.
        if !self.model.is_all_delivered() {
            self.world.sleep(ms(500)).await;
        }
        self.model.assert_all_delivered();
    }
}

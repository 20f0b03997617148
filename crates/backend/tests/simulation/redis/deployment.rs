//! A set of simulated Redis servers, and what can happen to it as a whole.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use super::node::{Node, PORT, Slots};
use super::reply::Reply;
use crate::sim::{Network, World};

const SLOTS: u16 = 16_384;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    Single,
    Replicated,
    /// Two masters, with a replica each.
    Cluster,
}

pub struct Deployment {
    pub layout: Layout,
    pub nodes: Vec<Rc<Node>>,
    /// The shard of each range of slots, by the range's start.
    owners: RefCell<BTreeMap<u16, usize>>,
}

fn slot_of(key: &[u8]) -> u16 {
    let tag = key.split(|byte| b"{}".contains(byte)).nth(1);
    crc16::State::<crc16::XMODEM>::calculate(tag.unwrap_or(key)) % SLOTS
}

impl Deployment {
    pub fn start(world: &Rc<World>, network: &Rc<Network>, layout: Layout) -> Rc<Self> {
        let shards: &[usize] = match layout {
            Layout::Single => &[0],
            Layout::Replicated => &[0, 0],
            Layout::Cluster => &[0, 0, 1, 1],
        };
        let deployment = Rc::new_cyclic(|this: &Weak<Self>| {
            let node = |(index, &shard)| {
                let slots = (layout == Layout::Cluster).then(|| this.clone() as Weak<dyn Slots>);
                Node::new(world, network, format!("redis{index}"), shard, slots)
            };
            let nodes = shards.iter().enumerate().map(node).collect();
            let owners = RefCell::new([(0, 0), (SLOTS / 2, 1)].into());
            Self {
                layout,
                nodes,
                owners,
            }
        });
        deployment.nodes.iter().for_each(Node::start);
        for [master, replica] in deployment.nodes.as_chunks().0 {
            replica.follow(master);
        }
        let kept = deployment.clone();
        world.at_end(move || drop(kept));
        deployment
    }

    pub fn master(&self, shard: usize) -> &Rc<Node> {
        let is_master = |node: &&Rc<Node>| node.shard == shard && node.master().is_none();
        self.nodes
            .iter()
            .find(is_master)
            .expect("a shard has a master")
    }

    /// Makes the replica master. It keeps what it has got, and the old master follows it.
    pub fn promote(&self, replica: &Rc<Node>) {
        let master = self.master(replica.shard);
        replica.promote();
        master.demote(replica);
    }

    /// Moves the slot of a key to the other shard, all at once.
    pub fn move_slot(&self, key: &[u8]) {
        let (slot, from) = (slot_of(key), self.locate(key).0);
        let next = self.shard_of(slot + 1);
        let ranges = [(slot, 1 - from), (slot + 1, next)].into_iter();
        (self.owners.borrow_mut()).extend(ranges.filter(|&(start, _)| start < SLOTS));
        let of_shard = |shard| self.nodes.iter().filter(move |node| node.shard == shard);
        self.nodes.iter().for_each(|node| node.catch_up());
        let mut moved = self.master(from).databases.borrow()[0].0.clone();
        moved.retain(|key, _| slot_of(key) == slot);
        for node in of_shard(1 - from) {
            node.databases.borrow_mut()[0].0.extend(moved.clone());
        }
        for node in of_shard(from) {
            node.databases.borrow_mut()[0]
                .0
                .retain(|key, _| slot_of(key) != slot);
            node.drop_moved_topics();
        }
    }

    fn shard_of(&self, slot: u16) -> usize {
        *self
            .owners
            .borrow()
            .range(..=slot)
            .next_back()
            .expect("slot 0 has an owner")
            .1
    }
}

impl Slots for Deployment {
    fn locate(&self, key: &[u8]) -> (usize, Reply) {
        let (slot, shard) = (slot_of(key), self.shard_of(slot_of(key)));
        (
            shard,
            Reply::Error(format!("MOVED {slot} {}:{PORT}", self.master(shard).name)),
        )
    }

    fn map(&self) -> Reply {
        let owners = self.owners.borrow();
        let ends = owners.keys().skip(1).copied().chain([SLOTS]);
        let range = |((&start, &shard), end): (_, u16)| {
            let master = self.master(shard);
            let nodes = [master.clone()].into_iter().chain(master.replicas());
            let nodes =
                nodes.map(|node| Reply::Array(vec![Reply::text(&node.name), Reply::count(PORT)]));
            Reply::Array(
                [Reply::count(start), Reply::count(end - 1)]
                    .into_iter()
                    .chain(nodes)
                    .collect(),
            )
        };
        Reply::Array(owners.iter().zip(ends).map(range).collect())
    }
}

//! What servers report about themselves and each other, and who is master as a result.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use redis::{FromRedisValue, Value};

use super::key::SLOTS;
use super::lag::Offsets;
use crate::host::Address;

/// The text of an INFO reply.
pub struct Info(pub String);

impl Info {
    fn fields(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.lines().filter_map(|line| line.split_once(':'))
    }

    pub fn get(&self, name: &str) -> &str {
        let field = self.fields().find(|field| field.0 == name);
        field.map_or("", |field| field.1)
    }

    /// The numbers of the databases that have keys.
    pub fn databases(&self) -> impl Iterator<Item = u32> {
        self.fields()
            .filter_map(|field| field.0.strip_prefix("db")?.parse().ok())
    }

    pub fn offsets(&self) -> Offsets {
        let number = |name| self.get(name).parse::<u64>().unwrap_or(0);
        let is_whole = number("repl_backlog_histlen") < number("repl_backlog_size");
        Offsets {
            current: number("master_repl_offset"),
            backlog_start: is_whole.then(|| number("repl_backlog_first_byte_offset")),
        }
    }

    pub fn replication(&self) -> Replication {
        // A server that does not say is taken for a master, as hosted services have only that.
        let is_master = matches!(self.get("role"), "master" | "");
        let replicas = self.fields().filter(|field| field.0.starts_with("slave"));
        let replicas = replicas.filter_map(|(_, text)| {
            let part = |name| text.split(',').find_map(|part| part.strip_prefix(name));
            tcp(part("ip=")?, part("port=")?)
        });
        Replication {
            is_master,
            is_in_sync: self.get("master_link_status") == "up"
                && !self.get("master_repl_offset").is_empty(),
            history: self.get("master_replid").to_owned(),
            was_promoted: is_master && self.get("second_repl_offset").parse::<u64>().is_ok(),
            peers: match tcp(self.get("master_host"), self.get("master_port")) {
                Some(master) => vec![master],
                None => replicas.collect(),
            },
            awaits_name: false,
            epoch: 0,
        }
    }
}

/// A server's place in replication, or a sentinel's view of it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Replication {
    pub is_master: bool,
    /// Whether a replica is receiving what its master publishes.
    pub is_in_sync: bool,
    /// The replication id, which a master shares with its replicas.
    pub history: String,
    /// It is a master that has been a replica. Each promotion begins a new history.
    pub was_promoted: bool,
    /// A master's replicas; for a replica or a sentinel, the master.
    pub peers: Vec<Address>,
    /// Without a `run_id`: other workers may still have another name for it.
    pub awaits_name: bool,
    /// How recent a sentinel's view is.
    pub epoch: u64,
}

pub fn tcp(host: &str, port: &str) -> Option<Address> {
    let (host, port) = (host.to_owned(), port.parse().ok()?);
    (!host.is_empty() && port > 0).then_some(Address::Tcp { host, port })
}

/// An address given by the cluster node at `source`. That leaves the host out if it is its own, and
/// writes `?` where it should give a name and knows none.
fn relative(host: &str, port: &str, source: &Address) -> Option<Address> {
    match source {
        _ if host == "?" => None,
        Address::Tcp { host: own, .. } if host.is_empty() => tcp(own, port),
        _ => tcp(host, port),
    }
}

/// The address in the `slot host:port` of a MOVED or ASK error.
pub fn redirect(details: &str, source: &Address) -> Option<Address> {
    let (host, port) = details.split_once(' ')?.1.rsplit_once(':')?;
    relative(host, port, source)
}

/// The slots of a cluster, each with its master and then that master's replicas.
#[derive(Clone, Default, PartialEq)]
pub struct SlotMap {
    pub shards: Vec<Vec<Address>>,
    /// An index into `shards` for each slot; out of range if nobody serves it.
    owners: Vec<u16>,
    /// Whether a redirect has changed it since it was read.
    is_amended: bool,
}

impl SlotMap {
    /// Reads the reply to CLUSTER SLOTS.
    pub fn parse(reply: &Value, source: &Address) -> Option<Self> {
        let text = |value| String::from_redis_value_ref(value).unwrap_or_default();
        let mut map = Self::default();
        for range in reply.as_sequence()? {
            let [Value::Int(first), Value::Int(last), nodes @ ..] = range.as_sequence()? else {
                return None;
            };
            let nodes = nodes.iter().map(|node| match node.as_sequence()? {
                [host, port, rest @ ..] => {
                    relative(&text(host), &text(port), source).or_else(|| {
                        // After the node's id come the names and values of its other addresses.
                        let (others, _) = rest.get(1)?.as_sequence()?.as_chunks();
                        let [_, ip] = others.iter().find(|[name, _]| text(name) == "ip")?;
                        tcp(&text(ip), &text(port))
                    })
                }
                _ => None,
            });
            let nodes: Vec<_> = nodes.collect();
            if let [Some(_), ..] = nodes[..] {
                let slots = u16::try_from(*first).ok()?..=u16::try_from(*last).ok()?;
                map.assign(slots, nodes.into_iter().flatten().collect());
            }
        }
        Some(map)
    }

    /// Gives slots to the shard whose master is first in `nodes`, adding the shard if it is new.
    fn assign(&mut self, slots: RangeInclusive<u16>, nodes: Vec<Address>) {
        let known = self.shards.iter().position(|shard| shard[0] == nodes[0]);
        let shard = known.unwrap_or_else(|| {
            self.shards.push(nodes);
            self.shards.len() - 1
        });
        self.owners.resize(SLOTS, u16::MAX);
        let slots = usize::from(*slots.start())..=usize::from(*slots.end());
        if let Some(owners) = self.owners.get_mut(slots) {
            owners.fill(shard as u16);
        }
    }

    /// Acts on a redirect.
    pub fn amend(&mut self, slot: u16, owner: Address) {
        self.assign(slot..=slot, vec![owner]);
        self.is_amended = true;
    }

    pub fn is_as_read(&self) -> bool {
        !self.is_amended
    }

    /// Each shard's highest slot; `None` if the shards may not be what they seem.
    pub fn highest_slots(&self) -> Option<impl Iterator<Item = u16>> {
        let highest = |shard| self.owners.iter().rposition(|&it| usize::from(it) == shard);
        let slots = (0..self.shards.len()).filter_map(highest);
        self.is_as_read().then(|| slots.map(|slot| slot as u16))
    }

    /// Each shard's lowest and highest slot, from high to low. A reshard seldom moves both at once.
    pub fn outer_slots(&self) -> Vec<u16> {
        let mut bounds = vec![None; self.shards.len()];
        for (slot, &shard) in (0..).zip(&self.owners) {
            if let Some(bounds) = bounds.get_mut(usize::from(shard)) {
                bounds.get_or_insert([slot; 2])[1] = slot;
            }
        }
        let slots = BTreeSet::from_iter(bounds.into_iter().flatten().flatten());
        slots.into_iter().rev().collect()
    }

    pub fn shard_of(&self, slot: u16) -> Option<usize> {
        let shard = usize::from(*self.owners.get(usize::from(slot))?);
        (shard < self.shards.len()).then_some(shard)
    }

    pub fn is_complete(&self) -> bool {
        !self.owners.is_empty() && !self.owners.contains(&u16::MAX)
    }
}

/// A connected server that calls itself master, outside a cluster.
pub struct Candidate<'a> {
    pub id: &'a str,
    /// Whether it is a seed, or was the master a moment ago.
    pub is_established: bool,
}

/// Two masters would each carry half of the publishes, so neither is used.
#[derive(Debug, PartialEq)]
pub struct Conflict;

/// The index of the candidate that is master. One server may be known by several addresses, and a replica
/// that was split off to become a master of its own does not unseat the real one.
pub fn elect(candidates: &[Candidate]) -> Result<Option<usize>, Conflict> {
    let any_established = candidates.iter().any(|candidate| candidate.is_established);
    let contends = |candidate: &Candidate| candidate.is_established == any_established;
    let Some(first) = candidates.iter().position(contends) else {
        return Ok(None);
    };
    let is_rival =
        |candidate: &Candidate| contends(candidate) && candidate.id != candidates[first].id;
    match candidates.iter().any(is_rival) {
        true => Err(Conflict),
        false => Ok(Some(first)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(host: &str, port: u16) -> Address {
        tcp(host, &port.to_string()).unwrap()
    }

    #[test]
    fn a_master_names_its_replicas_and_a_replica_its_master() {
        let master = "role:master\r\nslave0:ip=::1,port=7,state=online\r\nslave_x:1\r\n";
        let master = Info(master.into()).replication();
        assert!(master.is_master);
        assert_eq!(master.peers, [address("::1", 7)]);
        let replica = "role:slave\r\nmaster_host:m\r\nmaster_port:6\r\n\
    master_link_status:up\r\nmaster_repl_offset:9\r\n";
        let replica = Info(replica.into()).replication();
        assert!(!replica.is_master && replica.is_in_sync);
        assert_eq!(replica.peers, [address("m", 6)]);
    }

    #[test]
    fn a_cluster_node_that_gives_no_host_means_its_own() {
        let source = address("seed", 1);
        let reply = b"*1\r\n*4\r\n:0\r\n:9\r\n*2\r\n$-1\r\n:2\r\n*2\r\n$1\r\nr\r\n:3\r\n";
        let map = SlotMap::parse(&redis::parse_redis_value(reply).unwrap(), &source).unwrap();
        assert_eq!(map.shards, [[address("seed", 2), address("r", 3)]]);
        assert_eq!((map.shard_of(9), map.shard_of(10)), (Some(0), None));
        assert!(!map.is_complete());
        assert_eq!(redirect("5 :4", &source), Some(address("seed", 4)));
        assert_eq!(redirect("5 ::1:4", &source), Some(address("::1", 4)));
    }

    #[test]
    fn a_cluster_node_without_a_name_goes_by_its_ip_address() {
        let source = address("seed", 1);
        let reply = b"*1\r\n*3\r\n:0\r\n:9\r\n*4\r\n+?\r\n:2\r\n+id\r\n*2\r\n+ip\r\n+::1\r\n";
        let map = SlotMap::parse(&redis::parse_redis_value(reply).unwrap(), &source).unwrap();
        assert_eq!(map.shards, [[address("::1", 2)]]);
        assert_eq!(redirect("5 ?:4", &source), None);
    }

    #[test]
    fn only_one_master_is_ever_elected() {
        let candidate = |id, is_established| Candidate { id, is_established };
        assert_eq!(elect(&[]), Ok(None));
        assert_eq!(elect(&[candidate("a", false)]), Ok(Some(0)));
        assert_eq!(
            elect(&[candidate("a", true), candidate("a", true)]),
            Ok(Some(0))
        );
        assert_eq!(
            elect(&[candidate("a", false), candidate("b", true)]),
            Ok(Some(1))
        );
        assert_eq!(
            elect(&[candidate("a", true), candidate("b", true)]),
            Err(Conflict)
        );
    }
}

//! What servers report about themselves and each other, and who is master as a result.

use std::ops::RangeInclusive;

use redis::{FromRedisValue, Value};

use super::key::SLOTS;
use crate::Address;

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

    pub fn report(&self) -> Report {
        let is_master = self.get("role") == "master";
        let replicas = self.fields().filter(|field| field.0.starts_with("slave"));
        let replicas = replicas.filter_map(|(_, text)| {
            let part = |name| text.split(',').find_map(|part| part.strip_prefix(name));
            tcp(part("ip=")?, part("port=")?)
        });
        Report {
            is_master,
            is_in_sync: self.get("master_link_status") == "up",
            history: self.get("master_replid").to_owned(),
            peers: match tcp(self.get("master_host"), self.get("master_port")) {
                Some(master) => vec![master],
                None => replicas.collect(),
            },
            epoch: 0,
        }
    }
}

/// A server's place in replication, or a sentinel's view of it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    pub is_master: bool,
    /// Whether a replica is receiving what its master publishes.
    pub is_in_sync: bool,
    /// The replication id, which a master shares with its replicas.
    pub history: String,
    /// A master's replicas; for a replica or a sentinel, the master.
    pub peers: Vec<Address>,
    /// How recent a sentinel's view is.
    pub epoch: u64,
}

pub fn tcp(host: &str, port: &str) -> Option<Address> {
    let (host, port) = (host.to_owned(), port.parse().ok()?);
    (!host.is_empty() && port > 0).then_some(Address::Tcp { host, port })
}

/// An address given by the cluster node at `source`, which leaves the host out if it is its own.
fn relative(host: &str, port: &str, source: &Address) -> Option<Address> {
    match source {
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
                [host, port, ..] => relative(&text(host), &text(port), source),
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
    pub fn assign(&mut self, slots: RangeInclusive<u16>, nodes: Vec<Address>) {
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

    pub fn shard_of(&self, slot: u16) -> Option<usize> {
        let shard = usize::from(*self.owners.get(usize::from(slot))?);
        (shard < self.shards.len()).then_some(shard)
    }

    pub fn is_complete(&self) -> bool {
        !self.owners.is_empty() && !self.owners.contains(&u16::MAX)
    }
}

/// A connected server that calls itself master, outside a cluster.
pub struct Claim<'a> {
    pub id: &'a str,
    /// Whether it is a seed, or was the master a moment ago.
    pub is_established: bool,
}

/// Two masters would each carry half of the publishes, so neither is used.
#[derive(Debug, PartialEq)]
pub struct Conflict;

/// The index of the claim that holds. One server may be known by several addresses, and a replica
/// that was split off to become a master of its own does not unseat the real one.
pub fn elect(claims: &[Claim]) -> Result<Option<usize>, Conflict> {
    let any_established = claims.iter().any(|claim| claim.is_established);
    let contends = |claim: &Claim| claim.is_established == any_established;
    let Some(first) = claims.iter().position(contends) else {
        return Ok(None);
    };
    let is_rival = |claim: &Claim| contends(claim) && claim.id != claims[first].id;
    match claims.iter().any(is_rival) {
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
        let master = Info(master.into()).report();
        assert!(master.is_master);
        assert_eq!(master.peers, [address("::1", 7)]);
        let replica = "role:slave\r\nmaster_host:m\r\nmaster_port:6\r\nmaster_link_status:up\r\n";
        let replica = Info(replica.into()).report();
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
    fn only_one_master_is_ever_elected() {
        let claim = |id, is_established| Claim { id, is_established };
        assert_eq!(elect(&[]), Ok(None));
        assert_eq!(elect(&[claim("a", false)]), Ok(Some(0)));
        assert_eq!(elect(&[claim("a", true), claim("a", true)]), Ok(Some(0)));
        assert_eq!(elect(&[claim("a", false), claim("b", true)]), Ok(Some(1)));
        assert_eq!(elect(&[claim("a", true), claim("b", true)]), Err(Conflict));
    }
}

//! The client's commands, and the run that they ask for.

use std::time::Duration;

use nchan_protocol::pack::{Packer, Unpacker};
use nchan_protocol::value::parse_count;
use serde_json::json;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub seconds: u64,
    pub channels: u64,
    pub subscribers_per_channel: u64,
    pub messages_per_minute: u64,
    pub padding: u64,
}

impl Load {
    /// Each with its name in `init`, and the most that it may be.
    fn fields(&mut self) -> [(&'static str, &mut u64, u64); 5] {
        // Subscribers take the workers' own memory, which nothing else limits.
        let subscribers = 5_000_000 / self.channels.max(1);
        [
            ("time", &mut self.seconds, 86_400),
            ("channels", &mut self.channels, 1_000_000),
            (
                "subscribers_per_channel",
                &mut self.subscribers_per_channel,
                subscribers,
            ),
            (
                "messages_per_channel_per_minute",
                &mut self.messages_per_minute,
                600_000_000,
            ),
            ("message_padding_bytes", &mut self.padding, 1 << 20),
        ]
    }

    pub fn check(mut self) -> Result<Self, String> {
        match self
            .fields()
            .iter()
            .find(|(_, value, most)| **value > *most)
        {
            Some((name, _, most)) => Err(format!("{name} may be at most {most}")),
            None => Ok(self),
        }
    }

    pub fn duration(&self) -> Duration {
        Duration::from_secs(self.seconds)
    }

    /// When each message is due, for a worker that publishes to so many channels in turn.
    pub fn schedule(&self, channels: usize) -> impl Iterator<Item = Duration> + use<> {
        let per_minute = u128::from(self.messages_per_minute) * channels as u128;
        let count = (per_minute * u128::from(self.seconds)).div_ceil(60);
        (0..count).map(move |index| Duration::from_micros((index * 60_000_000 / per_minute) as u64))
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Command {
    Init(Load),
    Run,
    Abort,
    Finish,
    Unknown,
}

impl Command {
    /// What `init` leaves out, or gets wrong, is as in `load`.
    pub fn parse(text: &[u8], mut load: Load) -> Self {
        let text = String::from_utf8_lossy(text).to_ascii_lowercase();
        let mut words = text.split_whitespace();
        match words.next().unwrap_or_default() {
            "init" => {
                for (key, number) in words.filter_map(|word| word.split_once('=')) {
                    for (_, value, _) in load.fields().into_iter().filter(|it| it.0 == key) {
                        *value = parse_count(number.as_bytes()).unwrap_or(*value);
                    }
                }
                Self::Init(load)
            }
            "run" | "start" => Self::Run,
            "abort" => Self::Abort,
            "finish" | "end" => Self::Finish,
            _ => Self::Unknown,
        }
    }
}

/// One run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub id: u64,
    /// Tells the workers which location's settings to use.
    pub location: u64,
    /// Unix microseconds.
    pub init_time: u64,
    pub buffer_length: u32,
    pub message_timeout: u32,
    pub load: Load,
}

impl Plan {
    pub fn pack(mut self) -> Box<[u8]> {
        let mut packer = Packer::new(&[]);
        let own = [
            self.id,
            self.location,
            self.init_time,
            self.buffer_length.into(),
            self.message_timeout.into(),
        ];
        let load = self.load.fields().map(|(_, value, _)| *value);
        own.into_iter()
            .chain(load)
            .for_each(|number| packer.number(number));
        packer.finish()
    }

    pub fn unpack(packed: &[u8]) -> Self {
        let mut unpacker = Unpacker::new(packed);
        let mut plan = Self {
            id: unpacker.number(),
            location: unpacker.number(),
            init_time: unpacker.number(),
            buffer_length: unpacker.number() as u32,
            message_timeout: unpacker.number() as u32,
            load: Load::default(),
        };
        for (_, value, _) in plan.load.fields() {
            *value = unpacker.number();
        }
        plan
    }

    fn init_second(&self) -> u64 {
        self.init_time / 1_000_000
    }

    pub fn ready(mut self) -> String {
        let mut answer = json!({ "init_time": self.init_second() });
        for (name, value, _) in self.load.fields() {
            answer[name] = (*value).into();
        }
        format!("READY\n{answer:#}")
    }

    pub fn channel_id(&self, number: u64) -> String {
        format!("benchmark.{}-{}.{number}", self.init_second(), self.id)
    }

    /// `time` is in microseconds since `init_time`.
    pub fn body(&self, time: u64, sequence: usize) -> Vec<u8> {
        let mut body = format!("{time} {sequence} ").into_bytes();
        body.resize(body.len() + 8 + self.load.padding as usize, b'z');
        body
    }
}

/// The time in a [body](Plan::body).
pub fn sent_at(body: &[u8]) -> Option<u64> {
    parse_count(body.split(|&byte| byte == b' ').next()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOAD: Load = Load {
        seconds: 1,
        channels: 2,
        subscribers_per_channel: 3,
        messages_per_minute: 120,
        padding: 5,
    };

    #[test]
    fn init_takes_the_numbers_that_it_can_read() {
        let command = Command::parse(
            b"INIT  channels=7 time=soon colour=3 message_padding_bytes=0\r\n",
            LOAD,
        );
        assert_eq!(
            command,
            Command::Init(Load {
                channels: 7,
                padding: 0,
                ..LOAD
            })
        );
        assert_eq!(Command::parse(b"\xff", LOAD), Command::Unknown);
    }

    #[test]
    fn subscribers_are_limited_over_all_channels() {
        let with = |subscribers_per_channel| {
            Load {
                subscribers_per_channel,
                ..LOAD
            }
            .check()
        };
        assert!(with(2_500_000).is_ok());
        assert_eq!(
            with(2_500_001).unwrap_err(),
            "subscribers_per_channel may be at most 2500000"
        );
    }

    #[test]
    fn messages_are_spread_evenly() {
        let due: Vec<_> = LOAD.schedule(2).map(|due| due.as_millis()).collect();
        assert_eq!(due, [0, 250, 500, 750]);
        assert_eq!(LOAD.schedule(0).count(), 0);
    }

    #[test]
    fn a_plan_and_a_body_are_read_back() {
        let plan = Plan {
            id: u64::MAX,
            location: 6,
            init_time: 7,
            buffer_length: 8,
            message_timeout: 9,
            load: LOAD,
        };
        assert_eq!(Plan::unpack(&plan.pack()), plan);
        assert_eq!(plan.body(42, 1), b"42 1 zzzzzzzzzzzzz");
        assert_eq!(sent_at(&plan.body(42, 1)), Some(42));
    }
}

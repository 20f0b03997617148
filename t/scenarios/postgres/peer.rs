//! The other side: psql or Node's `pg`, in a session that sends and hears notifications.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use nchan_t::{repository, wait_for};
use serde_json::json;

use super::Postgres;

/// What psql prints after each command's output.
const END: &str = "-- the end --\n";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Program {
    Psql,
    Node,
}

pub struct Peer {
    program: Program,
    child: Child,
    output: BufReader<ChildStdout>,
    /// Names and payloads.
    heard: VecDeque<(String, String)>,
}

impl Postgres {
    pub fn peer(&self, program: Program) -> Peer {
        let mut command = match program {
            Program::Psql => self.psql(),
            Program::Node => {
                let mut node = Command::new("node");
                node.arg(repository().join("t/postgres/peer.js"))
                    .arg(self.url());
                node
            }
        };
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        Peer {
            program,
            child,
            output,
            heard: VecDeque::new(),
        }
    }
}

impl Peer {
    #[track_caller]
    pub fn run(&mut self, sql: &str) {
        match self.program {
            Program::Node => self.ask_node(sql, &[]),
            Program::Psql => {
                let output = self.exchange(&format!("{sql};\n\\echo {END}"), END);
                for report in output.split("Asynchronous notification \"").skip(1) {
                    let (both, _) = report
                        .rsplit_once("\" received from server process")
                        .unwrap();
                    let (name, payload) =
                        both.split_once("\" with payload \"").unwrap_or((both, ""));
                    self.heard.push_back((name.into(), payload.into()));
                }
            }
        }
    }

    #[track_caller]
    fn ask_node(&mut self, sql: &str, parameters: &[&str]) {
        let output = self.exchange(&format!("{}\n", json!([sql, parameters])), "\n");
        self.heard
            .extend(serde_json::from_str::<Vec<(String, String)>>(&output).unwrap());
    }

    #[track_caller]
    fn exchange(&mut self, input: &str, end: &str) -> String {
        self.child
            .stdin
            .as_ref()
            .unwrap()
            .write_all(input.as_bytes())
            .unwrap();
        let mut output = String::new();
        while !output.ends_with(end) {
            assert_ne!(
                self.output.read_line(&mut output).unwrap(),
                0,
                "{:?} has ended",
                self.program
            );
        }
        output
    }

    #[track_caller]
    pub fn listen(&mut self, name: &str) {
        self.run(&format!("LISTEN \"{}\"", name.replace('"', "\"\"")));
    }

    #[track_caller]
    pub fn notify(&mut self, name: &str, payload: &str) {
        match self.program {
            Program::Node => self.ask_node("SELECT pg_notify($1, $2)", &[name, payload]),
            Program::Psql => self.run(&format!(
                "SELECT pg_notify({}, {})",
                literal(name),
                literal(payload)
            )),
        }
    }

    /// The payload of the next notification, which has to be on this channel.
    #[track_caller]
    pub fn hear(&mut self, name: &str) -> String {
        let (channel, payload) = wait_for("a notification", || {
            if self.heard.is_empty() {
                self.run("SELECT 1");
            }
            self.heard.pop_front()
        });
        assert_eq!(channel, name);
        payload
    }
}

pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

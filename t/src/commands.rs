//! A client of the subprotocol `ws+json.nchan`.

use serde_json::{Value, json};

use crate::{Frame, Nginx, Request, WebSocket};

const PROTOCOL: &str = "ws+json.nchan";

pub struct Commander {
    pub socket: WebSocket,
}

impl Request {
    /// Adds the headers that open a socket for commands.
    pub fn commands(self) -> Self {
        self.upgrade().header("Sec-WebSocket-Protocol", PROTOCOL)
    }
}

impl Nginx {
    #[track_caller]
    pub fn commander(&self, request: impl Into<Request>) -> Commander {
        let socket = self.websocket(request.into().commands());
        let agreed = socket.handshake.header("Sec-WebSocket-Protocol");
        assert_eq!(agreed, Some(PROTOCOL));
        Commander { socket }
    }
}

impl Commander {
    #[track_caller]
    pub fn send(&mut self, command: Value) {
        self.socket.send(Frame::text(command.to_string()));
    }

    #[track_caller]
    pub fn receive(&mut self) -> Value {
        serde_json::from_str(&self.socket.receive_text()).expect("JSON")
    }

    /// Sends a command, whose answer has to come next.
    #[track_caller]
    pub fn ask(&mut self, mut command: Value) -> Value {
        let reference = json!(fastrand::u32(..));
        command["ref"] = reference.clone();
        self.send(command);
        let answer = self.receive();
        assert_eq!(answer["ref"], reference, "{answer}");
        answer
    }

    /// A command that has to succeed.
    #[track_caller]
    pub fn order(&mut self, command: Value) -> Value {
        let answer = self.ask(command);
        assert_eq!(answer["type"], "ok", "{answer}");
        answer
    }

    /// Returns the id that the subscription starts after.
    #[track_caller]
    pub fn subscribe(&mut self, channel: &str) -> Value {
        self.resume(channel, Value::Null)
    }

    #[track_caller]
    pub fn resume(&mut self, channel: &str, after: impl Into<Value>) -> Value {
        self.order(json!({"type": "subscribe", "channel": channel, "after": after.into()}))["id"]
            .take()
    }

    #[track_caller]
    pub fn unsubscribe(&mut self, channel: &str) {
        self.order(json!({"type": "unsubscribe", "channel": channel}));
    }

    #[track_caller]
    pub fn publish(&mut self, channel: &str, data: &str) {
        self.order(json!({"type": "publish", "channel": channel, "data": data}));
    }

    /// Asserts that a command of this type is refused with this status, and returns the reason.
    #[track_caller]
    pub fn expect_refusal(&mut self, kind: &str, channel: &str, status: u16) -> String {
        let answer = self.ask(json!({"type": kind, "channel": channel, "data": "refused"}));
        assert!(
            answer["type"] == "error" && answer["status"] == status,
            "{answer}"
        );
        answer["reason"].as_str().unwrap().into()
    }

    /// Asserts that this message comes next, and returns its envelope.
    #[track_caller]
    pub fn expect(&mut self, channel: &str, data: &str) -> Value {
        let envelope = self.receive();
        let found = ["type", "channel", "data"].map(|name| &envelope[name]);
        assert_eq!(found, ["message", channel, data], "{envelope}");
        envelope
    }

    /// Asserts that a notice of this type comes next.
    #[track_caller]
    pub fn expect_notice(&mut self, kind: &str, channel: &str) {
        assert_eq!(self.receive(), json!({"type": kind, "channel": channel}));
    }
}

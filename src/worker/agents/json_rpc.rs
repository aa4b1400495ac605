//! The client's side of JSON-RPC, for the drivers whose agents speak it.

use std::{collections::HashMap, fmt};

use serde_json::{Value, json};

use super::driver::Outbox;

const METHOD_NOT_FOUND: i64 = -32601;

/// `Call` says what a request was for, when its reply comes.
pub struct Peer<Call> {
    last_id: u64,
    calls: HashMap<u64, Call>,
}

pub enum Incoming<'a, Call> {
    Reply(Call, Result<&'a Value, Refusal<'a>>),
    Request { id: &'a Value, method: &'a str, params: &'a Value },
    Notification { method: &'a str, params: &'a Value },
}

/// The error in a reply.
pub struct Refusal<'a>(&'a Value);

impl<Call> Default for Peer<Call> {
    fn default() -> Self {
        Self { last_id: 0, calls: HashMap::new() }
    }
}

impl<Call> Peer<Call> {
    pub fn call(&mut self, call: Call, method: &str, params: Value, out: &mut Outbox) {
        self.last_id += 1;
        self.calls.insert(self.last_id, call);
        out.send(json!({"jsonrpc": "2.0", "id": self.last_id, "method": method, "params": params}));
    }

    /// `None` for a reply to nothing that was asked.
    pub fn sort<'a>(&mut self, message: &'a Value) -> Option<Incoming<'a, Call>> {
        let (id, params, error) = (&message["id"], &message["params"], &message["error"]);
        Some(match message["method"].as_str() {
            Some(method) if id.is_null() => Incoming::Notification { method, params },
            Some(method) => Incoming::Request { id, method, params },
            None => Incoming::Reply(
                self.calls.remove(&id.as_u64()?)?,
                if error.is_null() { Ok(&message["result"]) } else { Err(Refusal(error)) },
            ),
        })
    }
}

impl Refusal<'_> {
    pub fn code(&self) -> Option<i64> {
        self.0["code"].as_i64()
    }
}

impl fmt::Display for Refusal<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.0["message"].as_str().unwrap_or("an error with no message"))?;
        // The message is often just "Internal error".
        match &self.0["data"] {
            Value::Null => Ok(()),
            Value::String(detail) => write!(formatter, ": {detail}"),
            detail => write!(formatter, ": {detail}"),
        }
    }
}

pub fn notification(method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "method": method, "params": params})
}

pub fn reply(id: &Value, result: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": id, "result": result})
}

pub fn not_offered(id: &Value, method: &str) -> Value {
    let error = json!({"code": METHOD_NOT_FOUND, "message": format!("Berth does not offer {method:.100}")});
    json!({"jsonrpc": "2.0", "id": id, "error": error})
}

/// Plays the agent, for a driver's tests.
#[cfg(test)]
pub mod script {
    use berth_actors::protocol::StartTurn;

    use super::{
        super::driver::{Driver, Report},
        *,
    };

    pub struct Script<D> {
        pub driver: D,
        pub out: Outbox,
        pub arguments: Vec<String>,
    }

    impl<D: Driver + Default> Script<D> {
        /// Starts a first turn. `agent` and `turn` replace fields of a plain one.
        pub fn start(agent: Value, turn: Value) -> Self {
            let with = |mut base: Value, more: Value| {
                base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
                base
            };
            let agent = with(json!({"driver": "shell", "command": ["agent"], "env": {}}), agent);
            let turn = with(json!({"key": "k", "turn": 1, "prompt": "go", "agent": agent}), turn);
            let turn: StartTurn = serde_json::from_value(turn).unwrap();
            let (mut driver, mut out) = (D::default(), Outbox::default());
            let command = driver.start(&turn, &mut out).ok().unwrap();
            driver.prompt(&turn.prompt, &mut out);
            let arguments = command.as_std().get_args().map(|word| word.to_str().unwrap().into()).collect();
            Self { driver, out, arguments }
        }

        /// Takes the last message that was sent.
        #[track_caller]
        pub fn sent(&mut self) -> Value {
            self.out.messages.pop().expect("nothing was sent")
        }

        /// Answers the last message, which must be a call of this method, and gives its parameters.
        #[track_caller]
        pub fn grant(&mut self, method: &str, result: Value) -> Value {
            self.settle(method, "result", result)
        }

        #[track_caller]
        pub fn refuse(&mut self, method: &str, code: i64, message: &str) {
            self.settle(method, "error", json!({"code": code, "message": message}));
        }

        #[track_caller]
        fn settle(&mut self, method: &str, field: &str, content: Value) -> Value {
            let call = self.sent();
            assert_eq!(call["method"], method);
            self.driver.receive(&json!({"id": call["id"], field: content}), &mut self.out);
            call["params"].clone()
        }

        pub fn notify(&mut self, method: &str, params: Value) {
            self.driver.receive(&notification(method, params), &mut self.out);
        }

        pub fn request(&mut self, id: u64, method: &str, params: Value) {
            self.driver.receive(&json!({"id": id, "method": method, "params": params}), &mut self.out);
        }

        pub fn reports(&mut self) -> Vec<Report> {
            std::mem::take(&mut self.out.reports)
        }

        /// Why the process was given up, which must be the last report.
        #[track_caller]
        pub fn breakage(&mut self) -> String {
            match self.reports().pop() {
                Some(Report::Broken { reason }) => reason,
                other => panic!("expected a broken process, found {other:?}"),
            }
        }
    }
}

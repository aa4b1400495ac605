//! The control socket as a front end sees it. HTTP/1.0 keeps bodies free of chunk framing.

use std::{
    io::{BufReader, Read, Write},
    os::unix::net::UnixStream,
};

use berth::chaos::proxy::block;

use super::{Berth, DEADLINE, Value};

pub struct Response {
    pub status: u16,
    body: BufReader<UnixStream>,
}

/// One server-sent event.
#[derive(Debug, Default)]
pub struct Frame {
    pub id: Option<String>,
    pub data: String,
}

impl Berth {
    pub fn get(&self, target: &str, headers: &[&str]) -> Response {
        self.request("GET", target, headers, "").expect("the daemon did not reply")
    }

    pub fn post(&self, target: &str, body: &str) -> Response {
        self.try_post(target, body).expect("the daemon did not reply")
    }

    pub fn try_post(&self, target: &str, body: &str) -> Option<Response> {
        self.request("POST", target, &["Content-Type: application/json"], body)
    }

    fn request(&self, method: &str, target: &str, headers: &[&str], body: &str) -> Option<Response> {
        let mut socket = self.connect().ok()?;
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        let length = body.len();
        let request = format!(
            "{method} {target} HTTP/1.0\r\nHost: berth\r\nContent-Length: {length}\r\n{headers}\r\n{body}"
        );
        // A refusal may come before the whole body is sent.
        socket.write_all(request.as_bytes()).ok();
        let mut body = BufReader::new(socket);
        let head = block(&mut body)?;
        Some(Response { status: head[0].split(' ').nth(1).unwrap().parse().unwrap(), body })
    }
}

impl Response {
    #[track_caller]
    pub fn text(mut self) -> String {
        let mut text = String::new();
        self.body.read_to_string(&mut text).unwrap();
        text
    }

    #[track_caller]
    pub fn json(self) -> Value {
        let text = self.text();
        serde_json::from_str(&text).unwrap_or_else(|error| panic!("{error}: {text:.500}"))
    }

    /// The frames that carry data, until the daemon ends the stream.
    pub fn frames(mut self) -> impl Iterator<Item = Frame> {
        let frames = std::iter::from_fn(move || {
            let mut frame = Frame::default();
            for (field, value) in block(&mut self.body)?.iter().filter_map(|line| line.split_once(':')) {
                match field {
                    "id" => frame.id = Some(value.trim().into()),
                    "data" => frame.data += value.trim(),
                    _ => {}
                }
            }
            Some(frame)
        });
        frames.filter(|frame| !frame.data.is_empty())
    }
}

impl Frame {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.data).unwrap()
    }
}

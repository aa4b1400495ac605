//! Previews, as a browser and curl see them.

mod services;
mod session;

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    process::Command,
};

use crate::support::*;

const SERVER: &str = include_str!("server.py");

/// The host and the port of a URL in `.localhost`.
fn parts(url: &str) -> (&str, u16) {
    let (host, port) = url.trim_start_matches("http://").trim_end_matches('/').split_once(':').unwrap();
    (host, port.parse().unwrap())
}

/// The status and the body, after any redirect. The status is 0 if nothing listens.
fn fetch(url: &str, options: &[&str]) -> (u16, String) {
    let mut curl = Command::new("curl");
    curl.env_clear()
        .args(["-q", "--silent", "--location", "--write-out", "%{http_code}"])
        .args(options)
        .arg(url);
    let mut body = Process::spawn(&mut curl).finish().stdout;
    (body.split_off(body.len() - 3).parse().unwrap(), body)
}

#[track_caller]
fn await_server(url: &str) {
    eventually(&format!("{url} answers"), || fetch(url, &[]).0 == 200);
}

struct WebSocket(BufReader<TcpStream>);

impl WebSocket {
    #[track_caller]
    fn open(url: &str) -> Self {
        let (host, port) = parts(url);
        let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        let own = format!("Host: {host}:{port}\r\nOrigin: http://{host}:{port}");
        let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: a";
        write!(stream, "GET /socket HTTP/1.1\r\n{own}\r\n{upgrade}\r\n\r\n").unwrap();
        let mut stream = BufReader::new(stream);
        let head: Vec<_> =
            (&mut stream).lines().map(Result::unwrap).take_while(|it| !it.is_empty()).collect();
        assert!(head[0].starts_with("HTTP/1.1 101"), "{head:?}");
        Self(stream)
    }

    /// The server's answer, unless the connection was cut.
    fn ask(&mut self, text: &str) -> Option<String> {
        let frame = [&[0x81, 0x80 | text.len() as u8, 0, 0, 0, 0], text.as_bytes()].concat();
        self.0.get_mut().write_all(&frame).ok()?;
        let mut head = [0; 2];
        self.0.read_exact(&mut head).ok()?;
        std::io::read_to_string((&mut self.0).take(head[1].into())).ok()
    }
}

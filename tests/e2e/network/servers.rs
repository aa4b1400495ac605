//! All that these tests reach: servers of their own, on loopback.

use std::{
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream, UdpSocket},
    path::PathBuf,
    sync::{Arc, Mutex},
    thread,
};

use crate::support::{eventually, eventually_some};

/// A web server that also plays an upstream proxy, by answering for every host itself.
///
/// `/stream` is written by the test, `/files/PATH` is a file, `/echo` sends the body back, `/upgrade` switches
/// to a protocol that echoes, and all else says "hello".
#[derive(Clone)]
pub struct Web {
    pub port: u16,
    files: PathBuf,
    heads: Arc<Mutex<Vec<String>>>,
    streams: Arc<Mutex<Vec<TcpStream>>>,
}

impl Web {
    pub fn start() -> Self {
        Self::serving(PathBuf::new())
    }

    pub fn serving(files: PathBuf) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let web = Self { port, files, heads: Arc::default(), streams: Arc::default() };
        let server = web.clone();
        thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                let server = server.clone();
                thread::spawn(move || server.converse(&connection));
            }
        });
        web
    }

    /// Of every request so far, in lower case.
    pub fn heads(&self) -> Vec<String> {
        self.heads.lock().unwrap().clone()
    }

    /// The body of a response to `/stream`.
    #[track_caller]
    pub fn stream(&self) -> TcpStream {
        eventually_some("a stream is requested", || self.streams.lock().unwrap().pop())
    }

    fn converse(&self, mut connection: &TcpStream) -> io::Result<()> {
        let mut reader = BufReader::new(connection);
        loop {
            let lines = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let head = lines.collect::<Vec<_>>().join("\n");
            let Some(target) = head.split(' ').nth(1) else { return Ok(()) };
            self.heads.lock().unwrap().push(head.to_lowercase());
            let body = match target.split('?').next().unwrap() {
                _ if head.starts_with("CONNECT") => {
                    connection.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
                    continue;
                }
                "/stream" => {
                    connection.write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")?;
                    self.streams.lock().unwrap().push(connection.try_clone()?);
                    return Ok(());
                }
                "/upgrade" => {
                    connection
                        .write_all(b"HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n")?;
                    return reader.lines().try_for_each(|line| writeln!(connection, "{}", line?));
                }
                "/echo" => {
                    let length = head.lines().find_map(|line| line.strip_prefix("Content-Length: ")).unwrap();
                    let mut body = vec![0; length.parse().unwrap()];
                    reader.read_exact(&mut body).map(|()| body)
                }
                path => path
                    .strip_prefix("/files/")
                    .map_or(Ok("hello".into()), |file| fs::read(self.files.join(file))),
            };
            let (status, body) = body.map_or((404, Vec::new()), |body| (200, body));
            write!(connection, "HTTP/1.1 {status} Fine\r\nContent-Length: {}\r\n\r\n", body.len())?;
            connection.write_all(&body)?;
        }
    }
}

/// A name server. Names that begin with "outside" don't exist, and every other is 127.0.0.1.
pub struct Names {
    port: u16,
    asked: Arc<Mutex<String>>,
}

impl Names {
    pub fn start() -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        let names = Self { port: socket.local_addr().unwrap().port(), asked: Arc::default() };
        let asked = names.asked.clone();
        thread::spawn(move || {
            let mut query = [0; 1500];
            while let Ok((_, client)) = socket.recv_from(&mut query) {
                let end = 12 + query[12..].iter().position(|&byte| byte == 0).unwrap();
                let name = String::from_utf8_lossy(&query[13..end]).to_lowercase();
                let (exists, wants_v4) = (!name.starts_with("outside"), query[end + 2] == 1);
                asked.lock().unwrap().push_str(&name);
                let mut reply = query[..end + 5].to_vec();
                let (code, answers) = (if exists { 0x80 } else { 0x83 }, u8::from(exists && wants_v4));
                reply[2..12].copy_from_slice(&[0x81, code, 0, 1, 0, answers, 0, 0, 0, 0]);
                if answers == 1 {
                    reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4, 127, 0, 0, 1]);
                }
                socket.send_to(&reply, client).ok();
            }
        });
        names
    }

    /// The start of a `[gateway]` section that sends every look-up here.
    pub fn config(&self) -> String {
        format!("[gateway]\ndns = ['127.0.0.1:{}']\n", self.port)
    }

    pub fn was_asked(&self, label: &str) -> bool {
        self.asked.lock().unwrap().contains(label)
    }
}

#[track_caller]
pub fn await_close(stream: &mut TcpStream) {
    eventually("the connection is closed", || stream.write_all(b".").is_err());
}

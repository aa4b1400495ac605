//! A scripted model server on loopback. What it says, and in whose API, is up to the test.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
};

use super::{DEADLINE, Value, eventually, poll};

pub struct Model {
    pub port: u16,
    requests: Arc<Mutex<Vec<Request>>>,
    closed: Arc<AtomicBool>,
}

#[derive(Debug, Clone)]
pub struct Request {
    /// Without the query.
    pub path: String,
    /// With names in lower case.
    pub headers: Vec<(String, String)>,
    /// Null unless it is JSON.
    pub body: Value,
}

/// The answer to one request. The connection closes when the script returns.
pub struct Reply {
    connection: TcpStream,
    has_head: bool,
}

/// Holds a script, such as in mid-reply, until the test opens it.
#[derive(Clone, Default)]
pub struct Latch {
    reached: Arc<AtomicBool>,
    open: Arc<AtomicBool>,
}

impl Model {
    /// The script runs for each request, on a thread of its own.
    pub fn start(script: impl Fn(&Request, &mut Reply) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let model = Self {
            port: listener.local_addr().unwrap().port(),
            requests: Arc::default(),
            closed: Arc::default(),
        };
        let (script, requests, closed) = (Arc::new(script), model.requests.clone(), model.closed.clone());
        thread::spawn(move || {
            for connection in listener.incoming().flatten().take_while(|_| !closed.load(SeqCst)) {
                let (script, requests) = (script.clone(), requests.clone());
                thread::spawn(move || {
                    if let Ok(request) = Request::read(&connection) {
                        requests.lock().unwrap().push(request.clone());
                        script(&request, &mut Reply { connection, has_head: false });
                    }
                });
            }
        });
        model
    }

    /// As a session reaches it, if its profile has [`Self::network`].
    pub fn url(&self) -> String {
        format!("http://localhost:{}", self.port)
    }

    /// The line of a profile that lets a session reach this server and nothing else.
    pub fn network(&self) -> String {
        format!("network = [\"localhost:{}\"]", self.port)
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        self.closed.store(true, SeqCst);
        TcpStream::connect(("127.0.0.1", self.port)).ok();
    }
}

impl Request {
    fn read(connection: &TcpStream) -> io::Result<Self> {
        let mut reader = BufReader::new(connection);
        let lines = reader.by_ref().lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let path =
            head.first().and_then(|line| line.split([' ', '?']).nth(1)).ok_or(io::ErrorKind::InvalidData)?;
        let fields = head[1..].iter().filter_map(|line| line.split_once(':'));
        let headers = fields.map(|(name, value)| (name.to_lowercase(), value.trim().into())).collect();
        let request = Self { path: path.into(), headers, body: Value::Null };
        let mut body = vec![0; request.header("content-length").parse().unwrap_or(0)];
        reader.read_exact(&mut body)?;
        Ok(Self { body: serde_json::from_slice(&body).unwrap_or_default(), ..request })
    }

    /// Empty if there is none.
    pub fn header(&self, name: &str) -> &str {
        self.headers.iter().find(|(found, _)| found == name).map_or("", |(_, value)| value)
    }
}

impl Reply {
    pub fn json(&mut self, status: u16, body: &Value) {
        self.head(status, "application/json");
        self.write(&body.to_string());
    }

    /// Sends one server-sent event, named after its `type` if it has one.
    pub fn event(&mut self, data: &Value) {
        let name = data["type"].as_str().map(|name| format!("event: {name}\n")).unwrap_or_default();
        self.stream(&format!("{name}data: {data}\n\n"));
    }

    /// Adds any text to the event stream.
    pub fn stream(&mut self, text: &str) {
        self.head(200, "text/event-stream");
        self.write(text);
    }

    fn head(&mut self, status: u16, kind: &str) {
        if !std::mem::replace(&mut self.has_head, true) {
            self.write(&format!(
                "HTTP/1.1 {status} Scripted\r\ncontent-type: {kind}\r\nconnection: close\r\n\r\n"
            ));
        }
    }

    /// An interrupted agent hangs up.
    fn write(&mut self, text: &str) {
        self.connection.write_all(text.as_bytes()).ok();
    }
}

impl Latch {
    /// For the script.
    pub fn wait(&self) {
        self.reached.store(true, SeqCst);
        poll(DEADLINE, || self.open.load(SeqCst).then_some(()));
    }

    #[track_caller]
    pub fn await_arrival(&self) {
        eventually("the model's script reaches its latch", || self.reached.load(SeqCst));
    }

    pub fn open(&self) {
        self.open.store(true, SeqCst);
    }
}

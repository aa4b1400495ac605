//! The proxy between a raw client and a server that the test plays by hand.

use berth_actors::model::SessionId;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream},
    net::TcpStream,
    sync::mpsc,
};

use super::*;
use crate::gateway::read_until;

const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";
/// Longer than any test.
const NEVER: Duration = Duration::from_secs(3600);

/// The labels "a" and "b" lead to ports 1 and 2, and "dead" to a port that refuses.
struct Rig {
    listener: PreviewListener,
    address: SocketAddr,
    dialled: mpsc::UnboundedReceiver<(u16, DuplexStream)>,
    _accepting: AbortOnDropHandle<()>,
}

impl Rig {
    async fn new(adjust: impl FnOnce(&mut Limits)) -> Self {
        let mut limits = Limits { head_within: NEVER, ..LIMITS };
        adjust(&mut limits);
        let listener = PreviewListener::with_limits(PathBuf::new(), limits);
        let passages = [("a", "1"), ("b", "2"), ("dead", "3")].map(|(label, port)| {
            let (session, endpoint) = (SessionId::from_random(0), port.parse().unwrap());
            (label.into(), Passage { session, endpoint, keep_host: false })
        });
        listener.route(passages.into());
        let (servers, dialled) = mpsc::unbounded_channel();
        let dial: Dial = Arc::new(move |passage| {
            let ((near, far), port) = (tokio::io::duplex(4096), passage.endpoint.port.get());
            if port == 3 {
                return async { Err(Code::UpstreamUnavailable.error("<b>\r\nSet-Cookie: a")) }.boxed();
            }
            servers.send((port, far)).unwrap();
            async { Ok(Box::new(near) as Connection) }.boxed()
        });
        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = socket.local_addr().unwrap();
        Self { _accepting: listener.accept(socket, dial), listener, address, dialled }
    }

    async fn client(&self, request: &str) -> TcpStream {
        let mut client = TcpStream::connect(self.address).await.unwrap();
        say(&mut client, request).await;
        client
    }

    /// The next connection, which must be to this port, once a request's head has come through it.
    async fn server(&mut self, port: u16) -> DuplexStream {
        let (dialled, mut server) = soon(self.dialled.recv()).await.unwrap();
        assert_eq!(dialled, port);
        head(&mut server).await;
        server
    }
}

fn get(label: &str) -> String {
    format!("GET / HTTP/1.1\r\nHost: {label}.localhost\r\n\r\n")
}

async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(30), future).await.expect("it never happened")
}

async fn say(to: &mut (impl AsyncWrite + Unpin), text: &str) {
    to.write_all(text.as_bytes()).await.unwrap();
}

async fn hear(from: &mut (impl AsyncRead + Unpin), end: &str) -> String {
    let heard = soon(read_until(from, end, 1 << 16)).await.unwrap();
    assert!(heard.ends_with(end), "{heard:?} lacks {end:?}");
    heard
}

async fn head(from: &mut (impl AsyncRead + Unpin)) -> String {
    hear(from, "\r\n\r\n").await.to_lowercase()
}

async fn status(from: &mut TcpStream) -> u16 {
    head(from).await[9..12].parse().unwrap()
}

/// What is left before the other side closes.
async fn rest(from: &mut (impl AsyncRead + Unpin)) -> String {
    let mut rest = String::new();
    let _ = soon(from.read_to_string(&mut rest)).await;
    rest
}

#[tokio::test]
async fn bodies_stream_both_ways_and_connections_are_kept_for_one_preview_only() {
    let mut rig = Rig::new(|_| {}).await;
    let chunked = "Transfer-Encoding: chunked\r\n\r\n";
    let mut client =
        rig.client(&format!("POST / HTTP/1.1\r\nHost: A.example:1\r\n{chunked}2\r\nup\r\n")).await;
    let mut server = rig.server(1).await;
    hear(&mut server, "up\r\n").await;
    say(&mut server, &format!("HTTP/1.1 200 OK\r\n{chunked}4\r\ndown\r\n")).await;
    hear(&mut client, "down\r\n").await;
    say(&mut client, "0\r\n\r\n").await;
    hear(&mut server, "0\r\n\r\n").await;
    say(&mut server, "0\r\n\r\n").await;
    hear(&mut client, "0\r\n\r\n").await;

    say(&mut client, "GET http://b.localhost/x HTTP/1.1\r\nHost: a\r\nConnection: hop\r\nHop: 1\r\n\r\n")
        .await;
    assert_eq!(head(&mut server).await, "get /x http/1.1\r\nhost: localhost:1\r\n\r\n");
    say(&mut server, OK).await;
    assert_eq!(status(&mut client).await, 200);

    say(&mut client, &get("b")).await;
    say(&mut rig.server(2).await, "HTTP/1.0 200 OK\r\n\r\nto the end").await;
    assert!(hear(&mut client, "to the end\r\n0\r\n\r\n").await.starts_with("HTTP/1.1 200"));
    assert_eq!(rest(&mut server).await, "");
}

#[tokio::test]
async fn a_request_that_meets_a_closing_connection_is_repeated_only_if_that_is_safe() {
    let mut rig = Rig::new(|_| {}).await;
    let mut client = rig.client(&get("a")).await;
    let mut server = rig.server(1).await;
    say(&mut server, OK).await;
    assert_eq!(status(&mut client).await, 200);

    say(&mut client, &get("a")).await;
    head(&mut server).await;
    drop(server);
    let mut server = rig.server(1).await;
    say(&mut server, OK).await;
    assert_eq!(status(&mut client).await, 200);

    say(&mut client, &get("a").replace("GET", "POST")).await;
    head(&mut server).await;
    drop(server);
    assert_eq!(status(&mut client).await, 502);
    assert!(rig.dialled.is_empty());
}

#[tokio::test]
async fn revoking_cuts_upgraded_and_streaming_connections() {
    let mut rig = Rig::new(|_| {}).await;
    let upgrade = "Connection: keep-alive, Upgrade\r\nUpgrade: websocket\r\n\r\n";
    let mut socket = rig.client(&format!("GET / HTTP/1.1\r\nHost: a\r\n{upgrade}")).await;
    let mut server = rig.server(1).await;
    say(&mut server, &format!("HTTP/1.1 101 Switching Protocols\r\n{upgrade}early")).await;
    hear(&mut socket, "early").await;
    say(&mut socket, "reply").await;
    hear(&mut server, "reply").await;
    let mut stream = rig.client(&get("b")).await;
    let mut streamer = rig.server(2).await;
    say(&mut streamer, "HTTP/1.1 200 OK\r\n\r\nfirst").await;
    hear(&mut stream, "first\r\n").await;

    rig.listener.route(HashMap::new());
    assert_eq!([rest(&mut socket).await, rest(&mut stream).await], ["", ""]);
    assert_eq!([rest(&mut server).await, rest(&mut streamer).await], ["", ""]);
    assert_eq!(status(&mut rig.client(&get("a")).await).await, 404);
}

#[tokio::test]
async fn what_goes_wrong_is_explained_in_plain_text() {
    let mut rig = Rig::new(|_| {}).await;
    let mut client = rig.client(&get("dead")).await;
    let answer = head(&mut client).await;
    assert!(answer.starts_with("http/1.1 502") && !answer.contains("cookie"), "{answer}");
    assert!(answer.contains("content-type: text/plain") && answer.contains("nosniff"), "{answer}");
    hear(&mut client, "port 3 of session 000000000000: <b>  Set-Cookie: a.").await;

    for (request, expected) in [
        (get("c"), 404),
        ("GET / HTTP/1.0\r\n\r\n".into(), 404),
        ("CONNECT b:2 HTTP/1.1\r\nHost: a\r\n\r\n".into(), 400),
    ] {
        assert_eq!(status(&mut rig.client(&request).await).await, expected, "{request}");
    }
    for answer in ["-ERR this is Redis\r\n", "HTTP/1.1 101 Switching Protocols\r\n\r\n"] {
        let mut client = rig.client(&get("a")).await;
        say(&mut rig.server(1).await, answer).await;
        assert_eq!(status(&mut client).await, 502);
    }
}

#[tokio::test]
async fn one_preview_gets_only_its_share_and_a_client_that_leaves_frees_its_seat() {
    let mut rig = Rig::new(|limits| limits.per_preview = 1).await;
    let first = rig.client(&get("a")).await;
    let mut server = rig.server(1).await;
    assert_eq!(status(&mut rig.client(&get("a")).await).await, 503);
    let _neighbour = rig.client(&get("b")).await;
    rig.server(2).await;

    drop(first);
    assert_eq!(rest(&mut server).await, "");
    let _second = rig.client(&get("a")).await;
    rig.server(1).await;
}

#[tokio::test]
async fn a_slow_head_gives_up_its_seat_and_a_silent_server_is_a_timeout() {
    let wait = Duration::from_millis(300);
    let rig = Rig::new(|limits| {
        *limits = Limits { connections: 1, head_within: wait, answer_within: wait / 10, ..*limits }
    })
    .await;
    let began = std::time::Instant::now();
    let mut slow = rig.client("GET / HTTP/1.1\r\nHo").await;
    assert_eq!(status(&mut rig.client(&get("a")).await).await, 504);
    assert!(began.elapsed() >= wait);
    assert_eq!(rest(&mut slow).await, "");
}

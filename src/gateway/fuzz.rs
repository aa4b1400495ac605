//! Whatever a container says to the gateway. No destination is allowed here, so nothing is looked up or dialled.

use std::{cell::Cell, convert::Infallible};

use axum::body::Body;
use berth_actors::{network::Destination, settings::Settings};
use http::{Response, header};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, sink},
    net::UnixStream,
};

use super::{Files, policy::Policies, proxy, route::Peer, wire};
use crate::{fuzz::cases, layout::StateDir};

const REQUESTS: [&str; 4] = [
    "CONNECT a.invalid:443 HTTP/1.1\r\nHost: a.invalid:443\r\n\r\n",
    "GET http://user:word@a.invalid:8080/p?q=1 HTTP/1.1\r\nHost: b.invalid\r\nProxy-Authorization: Basic eA==\r\n\r\n",
    "POST http://[2001:db8::1]/ HTTP/1.0\r\nContent-Length: 2\r\nConnection: host, te\r\n\r\nhi",
    "GET http://192.0.2.1/ws HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
];
const WORDS: &[&str] = &[
    "@",
    "#",
    "?",
    "%0d%0a",
    "//",
    "*",
    "https",
    "CONNECT",
    ":0",
    ":+80",
    "0x7f",
    "Transfer-Encoding: chunked\r\n",
];

#[tokio::test]
async fn a_greeting_is_read_within_its_limit_and_names_no_path() {
    let mut greeted = 0;
    for case in cases(&["0123456789ab 00112233445566778899aabbccddeeff\nCONNECT"], &["../", "."], 3000) {
        let mut rest = &case[..];
        if let Some((session, _)) = wire::read_greeting(&mut rest).await {
            assert!(session.as_str().bytes().all(|byte| byte.is_ascii_alphanumeric()), "{session}");
            greeted += 1;
        }
        assert!(case.len() - rest.len() <= 128);
    }
    assert!(greeted > 0);
}

#[tokio::test]
async fn a_request_that_is_not_allowed_gets_at_most_one_short_refusal() {
    let state = tempfile::tempdir().unwrap();
    let files = Files::of(&StateDir::new(state.path().into()));
    files.publish(&Settings { profiles: [].into(), ..Settings::default() }).unwrap();
    let policy = Policies::new(&files.policy_dir()).current().unwrap();
    let mut refused = 0;
    for case in cases(&REQUESTS, WORDS, 1000) {
        let (mut near, far) = UnixStream::pair().unwrap();
        let mut answer = Vec::new();
        // The gateway may hang up with input unread.
        let talk = async {
            let _ = near.write_all(&case).await;
            let _ = near.shutdown().await;
            let _ = near.read_to_end(&mut answer).await;
        };
        tokio::join!(talk, proxy::serve(far, &policy, "absent"));
        let answer = String::from_utf8(answer).unwrap();
        assert!(answer.len() < 2048 && answer.matches("\r\n\r\n").count() <= 1, "{answer}");
        assert!(answer.is_empty() || answer[8..].starts_with(" 4"), "{answer}");
        refused += usize::from(wire::parse_refusal(&answer).is_some());
    }
    assert!(refused > 0);
}

#[tokio::test]
async fn a_request_that_is_passed_on_names_only_the_host_that_was_checked() {
    let passed = Cell::new(0);
    for case in cases(&REQUESTS, WORDS, 2000) {
        let service = service_fn(|request| {
            if let Some(checked) = proxy::destination(request.method(), request.uri())
                && let Some(onward) = proxy::onward(request, &checked, Peer::Upstream { authorization: None })
            {
                let hosts = onward.headers().get_all(header::HOST).iter().map(|host| host.to_str().unwrap());
                for host in hosts.chain([onward.uri().authority().unwrap().as_str()]) {
                    assert_eq!(Destination::parse(host, Some(80)).as_ref(), Some(&checked));
                }
                assert!(!onward.headers().contains_key(header::PROXY_AUTHORIZATION));
                passed.set(passed.get() + 1);
            }
            async { Ok::<_, Infallible>(Response::new(Body::empty())) }
        });
        let connection = TokioIo::new(tokio::io::join(&case[..], sink()));
        let _ = http1::Builder::new().half_close(true).serve_connection(connection, service).await;
    }
    assert!(passed.get() > 0);
}

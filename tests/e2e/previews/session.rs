//! Previews of a session's own ports.

use std::{fs, net::TcpListener};

use super::*;

fn serve(session: &Session, address: &str, port: u16) {
    fs::write(session.workspace().join("server.py"), SERVER).unwrap();
    session.sh(&format!("setsid -f python3 server.py {address} {port} </dev/null >/dev/null 2>&1")).ok();
}

fn status(berth: &Berth) -> Value {
    berth.send("/previews", "status", json!({}))["detail"].clone()
}

#[test]
fn a_url_leads_to_one_port_through_faults_restarts_and_sleep_until_it_is_revoked() {
    let berth = Berth::setup().config("[profiles.default]\nnetwork = \"none\"").start();
    let session = berth.open();
    assert_eq!(status(&berth)["address"], Value::Null);
    berth.cli(&["preview", "nobody", "3000"]).refuses(1, &["no session"]);
    berth.cli(&["preview", &session.id, "0"]).refuses(2, &["web:3000"]);

    let [url, other] = ["3000", "3001"].map(|port| berth.text(&["preview", &session.id, port]));
    let (code, page) = fetch(&url, &[]);
    assert!(code == 502 && page.contains("nothing listens on port 3000"), "{page}");
    serve(&session, "127.0.0.1", 3000);
    serve(&session, "::1", 3001);
    for (url, port) in [(&url, "3000"), (&other, "3001")] {
        await_server(url);
        assert_eq!(fetch(&format!("{url}moved"), &[]), (200, port.into()));
    }
    assert_eq!(fetch(&url.replace("//3000-", "//3001-"), &[]).0, 404);
    assert_eq!(fetch(&url, &["--header", "Origin: http://other.example"]).0, 403);
    let (upload, sent) = (berth.dir("files").join("upload"), numbers(1..=500_000));
    fs::write(&upload, &sent).unwrap();
    assert!(fetch(&url, &["--data-binary", &format!("@{}", upload.display())]) == (200, sent));

    let mut socket = WebSocket::open(&url);
    for path in ["/previews", &session.path("/container"), &session.path(""), "/sessions"] {
        berth.cli(&["chaos", "kill", path]).ok();
        assert_eq!(fetch(&url, &[]).0, 200, "{path}");
        assert_eq!(socket.ask(path).as_deref(), Some(path));
    }

    berth.kill();
    berth.serve();
    assert_eq!(fetch(&url, &[]).0, 200);
    assert_eq!(berth.text(&["preview", &session.id, "3001", "--keep-host"]), other);
    assert!(other.contains(&fetch(&format!("{other}host"), &[]).1));

    let mut socket = WebSocket::open(&url);
    assert_eq!(berth.text(&["preview", &session.id, "3000", "--revoke"]), "revoked 3000");
    eventually("the socket is cut", || socket.ask("still there").is_none());
    berth.cli(&["preview", &session.id, "3000", "--revoke"]).refuses(1, &["no preview"]);
    let renewed = berth.text(&["preview", &session.id, "3000"]);
    assert_eq!([fetch(&url, &[]).0, fetch(&renewed, &[]).0], [404, 200]);
    let listed = berth.json(&["preview"]);
    assert_eq!([&listed[0]["url"], &listed[1]["url"]], [&other, &renewed]);

    berth.cli(&["sleep", &session.id]).ok();
    let (code, page) = fetch(&renewed, &[]);
    assert!(code == 502 && page.contains("asleep"), "{page}");
    assert_eq!(session.state(), "asleep");
    serve(&session, "0.0.0.0", 3000);
    await_server(&renewed);

    berth.cli(&["rm", "--discard", &session.id]).ok();
    assert_eq!(fetch(&renewed, &[]).0, 404);
    eventually("its previews are forgotten", || status(&berth)["previews"] == 0);
    assert!(!berth.log().contains(parts(&renewed).0.split('.').next().unwrap()));
    berth.stop();
    berth.serve();
    assert_eq!(status(&berth)["address"], Value::Null);
}

#[test]
fn a_port_that_is_taken_is_awaited_or_left_and_the_config_can_name_another() {
    let offline = "[profiles.default]\nnetwork = \"none\"\n";
    let berth = Berth::setup().config(offline).start();
    let session = berth.open();
    let preview = || berth.cli(&["preview", &session.id, "3000"]);
    let url = preview().text();
    let take_port = || {
        berth.kill();
        let squatter = TcpListener::bind(("127.0.0.1", parts(&url).1)).unwrap();
        berth.serve();
        assert!(string(&status(&berth)["problem"]).contains("can't listen"));
        squatter
    };
    drop(take_port());
    eventually("the URL works again", || fetch(&url, &[]).0 == 502);

    let squatter = take_port();
    let moved = preview().text();
    assert!(parts(&moved).0 == parts(&url).0 && moved != url, "{moved}");
    assert_eq!(fetch(&moved, &[]).0, 502);

    let address = squatter.local_addr().unwrap();
    berth.write_config(&format!(
        "{offline}[previews]\naddress = \"{address}\"\nurl = \"https://*.p.example/\""
    ));
    berth.cli(&["send", "/", "reload"]).ok();
    preview().refuses(1, &["previews.address"]);
    drop(squatter);
    let host = parts(&url).0.replace(".localhost", ".p.example");
    assert_eq!(preview().text(), format!("https://{host}/"));
    assert_eq!(fetch(&format!("http://{address}/"), &["--header", &format!("Host: {host}")]).0, 502);
}

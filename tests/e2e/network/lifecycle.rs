use std::{fs, io::Write, net::TcpStream, process::Command};

use super::{Names, Web, servers::await_close, setup};
use crate::support::{BINARY, Process, Session, docker, eventually};

/// Sends a line, and waits until `curl` has written it to the workspace, which needs no daemon.
#[track_caller]
fn flows(stream: &mut TcpStream, file: &std::path::Path, line: &str) {
    writeln!(stream, "{line}").unwrap();
    eventually(&format!("{line:?} arrives"), || {
        fs::read_to_string(file).is_ok_and(|text| text.contains(line))
    });
}

#[track_caller]
fn assert_reaches(session: &Session, web: &Web) {
    assert_eq!(session.sh(&format!("curl -sS http://localhost:{}/", web.port)).text(), "hello");
}

#[test]
fn a_response_streams_on_through_actor_faults_a_daemon_kill_and_an_upgrade() {
    let (names, web) = (Names::start(), Web::start());
    let port = web.port;
    let mut berth = setup(&names, &format!("['site.test', 'localhost:{port}']")).start();
    let session = berth.open();
    let (id, file, gate) = (session.id.clone(), session.workspace().join("reply"), session.gate());
    let turn = session.queue(&format!(
        "({gate}; curl -so refusal http://unlisted.test:{port}/) & curl -sSNp http://site.test:{port}/stream | tee reply"
    ));
    let mut stream = web.stream();
    flows(&mut stream, &file, "first");
    let old = berth.gateways();

    berth.cli(&["chaos", "kill", "/gateway"]).ok();
    eventually("/gateway has restarted", || berth.actor("/gateway").unwrap()["restarts"] == 1);
    assert_reaches(&session, &web);
    flows(&mut stream, &file, "actor killed");
    assert_eq!(berth.gateways(), old);

    berth.kill();
    flows(&mut stream, &file, "daemon killed");
    gate.open();
    eventually("a new connection is judged", || file.with_file_name("refusal").exists());

    // Written by another process, so that no fork of this one holds the file open when it is run.
    berth.binary = berth.dir("upgrade").join("berth");
    let copy = r#"cp "$0" "$1" && echo >>"$1""#;
    Process::spawn(Command::new("sh").args(["-c", copy, BINARY]).arg(&berth.binary)).finish().ok();
    let socket = berth.home.join("gateway/socket/gateway.sock");
    let inode = || std::os::unix::fs::MetadataExt::ino(&socket.metadata().unwrap());
    let before = inode();
    berth.serve();
    eventually("the new gateway takes the socket", || inode() != before);
    let session = berth.session(&id);
    assert_reaches(&session, &web);
    flows(&mut stream, &file, "upgraded");
    assert_eq!(berth.gateways().len(), 2);

    drop(stream);
    let transcript = session.await_turn(turn);
    transcript.assert_completed(turn, "first\nactor killed\ndaemon killed\nupgraded\n");
    assert_eq!(transcript.of_type("network_refused").len(), 1);
    eventually("the old gateway is gone", || !docker::exists(&old[0]));
    assert_reaches(&session, &web);
}

#[test]
fn a_killed_gateway_drops_only_its_connections_and_an_unneeded_one_goes() {
    let (names, web) = (Names::start(), Web::start());
    let berth = setup(&names, &format!("['localhost:{}']", web.port)).start();
    assert_eq!(berth.gateways(), [""; 0]);
    let session = berth.open();
    let url = format!("http://localhost:{}", web.port);
    let turn = session.queue(&format!("curl -so /dev/null {url}/stream; curl -sS {url}/"));
    let mut stream = web.stream();
    let gateway = berth.gateways().remove(0);
    let details = docker::inspect(&gateway);
    assert!(details["HostConfig"]["ReadonlyRootfs"] == true && details["HostConfig"]["CapDrop"][0] == "ALL");
    assert!(!details["Config"]["User"].as_str().unwrap().starts_with("0:"));

    docker::text(&["kill", &gateway]);
    await_close(&mut stream);
    session.await_turn(turn).assert_completed(turn, "hello");

    // With no daemon, Docker brings it back.
    let (gateway, container) = (berth.gateways().remove(0), session.container());
    berth.kill();
    let pid = docker::inspect(&gateway)["State"]["Pid"].as_i64().unwrap();
    let pid = rustix::process::Pid::from_raw(pid.try_into().unwrap()).unwrap();
    rustix::process::kill_process(pid, crate::support::Signal::KILL).unwrap();
    eventually("Docker restarts it", || docker::inspect(&gateway)["RestartCount"] == 1);
    assert_eq!(docker::text(&["exec", &container, "curl", "-sS", &url]), "hello");

    berth.serve();
    berth.cli(&["sleep", &session.id]).ok();
    eventually("no gateway is left", || berth.gateways().is_empty());
    assert_reaches(&session, &web);
}

//! How containers are confined, how they are destroyed, and whose they are.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    os::unix::net::UnixListener,
    process::Command,
};

use crate::support::*;

#[test]
fn ten_thousand_orphans_leave_no_zombie() {
    let berth = Berth::start();
    let session = berth.open();
    assert_eq!(docker::inspect(&session.container())["HostConfig"]["Init"], true);
    session.prompt("for n in $(seq 10000); do (: &) || exit; done").ok();
    eventually("no zombie is left", || !session.sh("cat /proc/[0-9]*/status").stdout.contains("zombie"));
}

#[test]
fn a_container_has_no_privilege_network_or_docker_socket() {
    let berth = Berth::start();
    let session = berth.open();
    let status = session.prompt("cat /proc/self/status").text();
    for line in ["CapBnd:\t0000000000000000", "CapEff:\t0000000000000000", "NoNewPrivs:\t1"] {
        assert!(status.contains(line), "no {line:?} in\n{status}");
    }
    assert_ne!(session.prompt("id -u").text(), "0");
    assert_eq!(session.sh("cat /sys/class/net/*/operstate | grep -cx up").stdout, "0\n");

    let details = docker::inspect(&session.container());
    assert!(!details["Mounts"].to_string().contains("docker.sock"));
    assert_eq!(details["HostConfig"]["LogConfig"]["Config"]["max-size"], "1m");
    assert_eq!(details["Config"]["Labels"]["berth.session"], session.id);
}

#[test]
fn memory_follows_the_operators_settings_and_cpu_the_host() {
    let config = "default_memory = '900m'\nmax_memory = '700m'\n[profiles.large]\nmemory = '800m'";
    let berth = Berth::setup().config(config).start();
    let cores = std::thread::available_parallelism().unwrap().get() as u64;
    for (profile, mebibytes) in [("default", 700), ("large", 800)] {
        let limits = &docker::inspect(&berth.open_with(&["--profile", profile]).container())["HostConfig"];
        assert_eq!([&limits["Memory"], &limits["PidsLimit"]], [mebibytes << 20, 8192]);
        assert_eq!(limits["CpuQuota"], limits["CpuPeriod"].as_u64().unwrap() * cores);
    }
}

/// A volume or a network that is removed even if the test fails.
struct Resource {
    kind: &'static str,
    name: String,
}

impl Resource {
    fn create(kind: &'static str, options: &[&str]) -> Self {
        let name = unique("berth-e2e");
        docker::text(&[&[kind, "create"], options, &[&name]].concat());
        Self { kind, name }
    }

    fn exists(&self) -> bool {
        docker::cli(&[self.kind, "inspect", &self.name]).code == 0
    }
}

impl Drop for Resource {
    fn drop(&mut self) {
        docker::cli(&[self.kind, "rm", &self.name]);
    }
}

#[test]
fn sleep_destroys_only_the_agents_container_and_rm_all_that_is_the_sessions() {
    let proxy = Proxy::start();
    let berth = Berth::setup().docker_host(proxy.host()).start();
    let session = berth.open();
    let of_session = format!("--label=berth.session={}", session.id);
    let labels = [&format!("--label=berth.install={}", session.install()), of_session.as_str()];
    let image = berth.busybox_image();
    let child = berth.create_container(&[labels[0], labels[1], &image, "true"]);
    let stranger = berth.create_container(&["--label=berth.install=another", &of_session, &image, "true"]);
    let volume = Resource::create("volume", &labels);
    let network = Resource::create("network", &["--internal", labels[0], labels[1]]);
    let children = || [docker::exists(&child), volume.exists(), network.exists()];

    let container = session.container();
    berth.cli(&["sleep", &session.id]).ok();
    let mut changes = proxy.requests();
    changes.retain(|request| request.contains(&container) && !request.starts_with("GET"));
    let [.., stop, remove] = &changes[..] else { panic!("{changes:?}") };
    assert!(stop.contains("/stop?t=5") && remove.starts_with("DELETE"), "{changes:?}");
    assert!(!docker::exists(&container));
    berth.cli(&["restart", &session.id]).ok();
    assert_eq!(children(), [true; 3]);

    berth.cli(&["rm", "--discard", &session.id]).ok();
    assert_eq!(children(), [false; 3]);
    assert!(docker::exists(&stranger));
    berth.assert_empty();
}

#[test]
fn an_installation_that_boots_leaves_anothers_containers_alone() {
    let busy = Berth::start();
    let session = busy.open();
    let gate = session.gate();
    let follower = session.follow(&format!("{gate}; echo through"));
    gate.await_arrival();

    let proxy = Proxy::start();
    let other = Berth::setup().docker_host(proxy.host()).start();
    let own = other.open();
    assert_ne!(own.install(), session.install());
    other.kill();
    other.serve();
    other.send("/engine", "reconcile", json!({}));
    other.cli(&["rm", "--discard", &own.id]).ok();
    other.assert_empty();

    let seen = proxy.requests().join("\n");
    assert!(!seen.contains(&session.container()) && !seen.contains(&session.id), "{seen}");
    gate.open();
    assert_eq!(follower.finish().text(), "through");
}

#[test]
fn the_worker_answers_the_host_but_nobody_in_its_container() {
    const ASK: &str = r#"
        $SIG{PIPE} = "IGNORE";
        my $socket = IO::Socket::UNIX->new(Peer => "worker.sock") or die $!;
        print $socket "GET /v1/status HTTP/1.0\r\n\r\n";
        print <$socket>"#;
    let ask = ["perl", "-MIO::Socket::UNIX", "-e", ASK];
    let berth = Berth::start();
    let session = berth.open();

    let outside = Process::spawn(Command::new(ask[0]).args(&ask[1..]).current_dir(session.run_dir(1)));
    assert!(outside.finish().text().contains("turn_active"));
    let inside = berth.send(&session.path(""), "exec", json!({"argv": ask, "workdir": "/.berth/run"}));
    assert!(inside["exit_code"] == 0 && !string(&inside["stdout"]).contains("turn_active"), "{inside}");
}

#[test]
fn the_daemon_follows_no_link_in_a_workers_directory() {
    let berth = Berth::start();
    let session = berth.open();
    let (container, run, outside) = (session.container(), session.run_dir(1), berth.dir("outside"));
    let decoy = UnixListener::bind(outside.join("decoy.sock")).unwrap();
    decoy.set_nonblocking(true).unwrap();
    let event = json!({"seq": 1, "time": "2020-01-01T00:00:00Z", "type": "notice", "text": "private"});
    fs::write(outside.join("file"), format!("{event}\n")).unwrap();

    // Paused, or the worker would repair its socket.
    docker::text(&["pause", &container]);
    for (name, target) in [("worker.sock", "decoy.sock"), ("spool-00000000000000000001.jsonl", "file")] {
        symlink(outside.join(target), run.join("link")).unwrap();
        fs::rename(run.join("link"), run.join(name)).unwrap();
    }
    symlink(&outside, run.join("directory")).unwrap();
    let probe = berth.cli_json(&["send", &session.path("/container"), "probe"]);
    assert_eq!(probe.error_code(), "worker_unavailable");

    docker::text(&["rm", "--force", &container]);
    session.await_state("asleep");
    assert!(!berth.text(&["events", &session.id]).contains("private"));
    berth.cli(&["rm", "--discard", &session.id]).ok();
    assert!(decoy.accept().is_err(), "the daemon connected through the link");
    assert!(outside.join("file").exists());
}

#[test]
fn the_control_socket_admits_only_its_owner_and_group() {
    let berth = Berth::setup().no_config().start();
    let mode = |path| fs::metadata(path).unwrap().mode() & 0o777;
    assert_eq!([mode(berth.home.clone()), mode(berth.home.join("berth.sock"))], [0o700, 0o660]);

    // Only root can try it as someone else, so any other user shuts itself out.
    fs::set_permissions(&berth.home, Permissions::from_mode(0o755)).unwrap();
    if !is_root() {
        fs::set_permissions(berth.home.join("berth.sock"), Permissions::from_mode(0o060)).unwrap();
    }
    let fix = if is_root() { "run as its owner" } else { "usermod" };
    berth.cli_unprivileged(&["new"]).refuses(1, &["berth.sock", fix]);
}

use std::{fs, thread};

use super::{assert_nothing_left_in_docker, open, start, web};
use crate::support::{Berth, Session, docker, eventually, json, string};

/// Redis is slow to start here, so only a wait for its health finds it up.
fn project(image: &str) -> String {
    format!(
        r#"
volumes:
  data:
services:
  cache:
    image: {image}
    command: sh -c 'sleep 1; exec redis-server --dir /data --save 3600 1 --protected-mode no'
    volumes: ["data:/data"]
    healthcheck: {{test: [CMD, redis-cli, ping], interval: 200ms, retries: 500}}
  once:
    image: {image}
    command: cat /site/installed
    volumes: ["./site:/site"]
  web:
    image: {image}
    command: httpd -f -vv -h /site
    env_file: web.env
    volumes: ["./site:/site"]
"#
    )
}

fn redis(session: &Session, command: &str) -> String {
    let script = format!("printf '{command}\\r\\nQUIT\\r\\n' | curl -sS telnet://cache:6379 | tr -d '\\r'");
    session.prompt(&script).text()
}

fn open_project<'a>(berth: &'a Berth, image: &str) -> Session<'a> {
    let repo = berth.repo_with_services(&[
        ("compose.yaml", &project(image)),
        ("berth.toml", "compose = 'compose.yaml'\ninstall = ['sleep 1; echo migrated >site/installed']"),
        ("web.env", "A=1"),
        ("site/index.html", "home"),
    ]);
    berth.open_with(&["--agent", "shell", "--repo", &repo.path])
}

#[test]
fn services_are_up_for_the_first_turn_and_only_what_changed_is_replaced() {
    let berth = start(Berth::setup());
    let image = berth.redis_image();
    let session = open_project(&berth, &image);
    assert_eq!(redis(&session, "PING"), "+PONG\n+OK");
    assert_eq!(session.prompt("echo edited >site/index.html; curl -sS http://web/").text(), "edited");
    let (cache, first_web) =
        (session.await_service("cache", "healthy"), session.await_service("web", "running"));
    let limits = docker::inspect(&cache)["HostConfig"].take();
    assert_eq!(limits["Memory"], docker::inspect(&session.container())["HostConfig"]["Memory"]);
    assert_eq!(
        (&limits["PidsLimit"], &limits["LogConfig"]["Config"]["max-size"]),
        (&json!(8192), &json!("1m"))
    );
    let table = berth.text(&["services", &session.id]);
    assert!(table.lines().any(|row| row.split_whitespace().take(3).eq(["once", "exited", "0"])), "{table}");
    assert_eq!(berth.text(&["services", &session.id, "once"]), "migrated");
    berth.cli(&["services", &session.id, "wbe"]).refuses(1, &["did you mean \"web\""]);

    // Both happen in the middle of a turn, whose container was made before `extra` had a name.
    let follower = berth.spawn(&["services", &session.id, "--follow", "--tail", "0"]);
    let extra = format!("  extra: {{image: {image}, command: httpd -f -vv -h /etc}}");
    let reach = "until curl -sf http://extra/passwd; do sleep 0.1; done";
    let edit = format!("echo A=2 >web.env; echo '{extra}' >>compose.yaml; {reach}");
    assert_eq!(session.prompt(&edit).text(), "root:x:0:0::/:/bin/sh");
    follower.await_stdout("extra | ");
    let (second_web, extra) =
        (session.await_service("web", "running"), session.await_service("extra", "running"));
    assert_ne!(second_web, first_web);
    assert_eq!(
        docker::text(&["exec", &second_web, "sh", "-c", "echo $A; curl -sS http://extra/passwd"]),
        "2\nroot:x:0:0::/:/bin/sh"
    );
    assert_eq!(session.await_service("cache", "healthy"), cache);

    let before = session.services()["services"].take();
    for (line, reason) in
        [("  bad: {image: x, privileged: true}", "services.bad.privileged"), ("  [", "compose.yaml")]
    {
        session.sh(&format!("cp compose.yaml ~/good; echo '{line}' >>compose.yaml")).ok();
        session.await_notice(&string(&session.services()["problem"]));
        assert!(berth.cli(&["services", &session.id]).ok().stderr.contains(reason));
        assert_eq!(redis(&session, "PING"), "+PONG\n+OK");
        assert_eq!(session.services()["services"], before);
        session.sh("cp ~/good compose.yaml").ok();
    }
    session.prompt("sed -i /extra/d compose.yaml").ok();
    eventually("the dropped service is gone", || !docker::exists(&extra));
    assert_eq!(session.await_service("web", "running"), second_web);
    assert_eq!(session.services()["problem"], json!(null));
}

#[test]
fn a_stack_outlives_sleep_and_daemons_and_its_volumes_outlive_restart_and_archive() {
    let mut berth = start(Berth::setup());
    let id = open_project(&berth, &berth.redis_image()).id;
    let session = berth.session(&id);
    redis(&session, "SET key kept");
    let cache = session.await_service("cache", "healthy");
    let private = "mkdir -m 700 /data/own; echo secret >/data/own/file; chown -R 999:998 /data/own";
    docker::text(&["exec", &cache, "sh", "-c", private]);
    let starts = |berth: &Berth| -> Vec<_> {
        let containers = berth.labelled("container", "berth.stack");
        containers.iter().map(|it| (it.clone(), docker::inspect(it)["State"]["StartedAt"].take())).collect()
    };
    let before = starts(&berth);

    berth.cli(&["chaos", "kill", &session.path("/stack")]).ok();
    berth.cli(&["sleep", &id]).ok();
    berth.kill();
    berth.upgrade();
    berth.serve();
    let session = berth.session(&id);
    assert_eq!(session.await_service("cache", "healthy"), cache);
    assert_eq!(session.state(), "asleep");
    assert_eq!(redis(&session, "GET key"), "$4\nkept\n+OK");
    assert_eq!(starts(&berth), before);
    docker::text(&["restart", "--time=0", &session.await_service("web", "running")]);

    berth.cli(&["restart", &id]).ok();
    assert_eq!(redis(&session, "GET key"), "$4\nkept\n+OK");
    assert!(!docker::exists(&cache));

    // Redis writes this to the volume only when it is stopped.
    redis(&session, "SET key packed");
    berth.cli(&["archive", &id]).ok();
    assert_nothing_left_in_docker(&session);
    berth.cli(&["unarchive", &id]).ok();
    assert_eq!(redis(&session, "GET key"), "$6\npacked\n+OK");
    let cache = session.await_service("cache", "healthy");
    assert_eq!(docker::text(&["exec", &cache, "stat", "-c", "%u:%g %a", "/data/own"]), "999:998 700");
    assert_eq!(docker::text(&["exec", "--user=999", &cache, "cat", "/data/own/file"]), "secret");

    berth.cli(&["rm", "--discard", &id]).ok();
    assert_nothing_left_in_docker(&session);
    berth.assert_empty();
}

#[test]
fn a_compose_file_added_in_a_turn_is_joined_once_that_turn_is_over() {
    let berth = start(Berth::setup());
    let file = web(&berth.redis_image(), "");
    let (queued, idle) = (berth.open(), berth.open());
    let add = format!("echo '{file}' >compose.yaml; echo 'compose = \"compose.yaml\"' >berth.toml");
    let reach = "curl -sS http://web/nsswitch.conf";
    let (gate, first) = (queued.gate(), [queued.container(), idle.container()]);
    assert_eq!(docker::inspect(&first[0])["Config"]["NetworkDisabled"], true);
    queued.queue(&format!("{add}; {gate}; echo whole"));
    queued.queue(reach);
    idle.prompt(&add).ok();
    let service = queued.await_service("web", "running");

    eventually("the idle session has a new container", || {
        idle.show()["container"]["id"].as_str().is_some_and(|id| id != first[1])
    });
    assert!(string(&idle.transcript().of_type("asleep")[0]["reason"]).contains("reaches the services"));
    assert_eq!(idle.sh(reach).text(), "hosts: files dns");
    assert_eq!(queued.container(), first[0]);
    gate.open();
    let transcript = queued.await_turn(2);
    transcript.assert_completed(1, "whole\n");
    transcript.assert_completed(2, "hosts: files dns\n");

    // Each reaches its own by address, and not the other's.
    let networks = docker::inspect(&service)["NetworkSettings"]["Networks"].take();
    let (name, endpoint) = networks.as_object().unwrap().iter().next().unwrap();
    let direct =
        format!("curl -sS --noproxy '*' -m 1 http://{}/nsswitch.conf", string(&endpoint["IPAddress"]));
    queued.sh(&direct.replace("-m 1", "")).ok();
    assert_ne!(idle.sh(&direct).code, 0);
    let network = docker::cli(&["network", "inspect", name]).json()[0].take();
    assert_eq!(network["Internal"], true);
    let bridge = format!("br-{:.12}", string(&network["Id"]));
    assert!(fs::exists(format!("/sys/class/net/{bridge}")).unwrap());
    assert!(if_addrs::get_if_addrs().unwrap().iter().all(|it| it.name != bridge || it.ip().is_ipv6()));

    queued.prompt("rm berth.toml").ok();
    queued.await_service("web", "exited");
}

#[test]
#[ignore = "slow"]
fn slow_forty_stacks_all_start() {
    let berth = start(Berth::setup().config("[profiles.default]\nnetwork = 'none'"));
    let repo = berth
        .repo_with_services(&[("compose.yaml", &web(&berth.busybox_image(), "").replace("/etc", "/bin"))]);
    let open_ten = || {
        for _ in 0..10 {
            let session = berth.open_with(&["--repo", &repo.path]);
            session.sh("curl -sSI http://web/sh").ok();
        }
    };
    thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(open_ten))));
    assert_eq!(berth.labelled("network", "berth.stack").len(), 40);
    assert_eq!(berth.labelled("container", "berth.role=service").len(), 40);
}

#[test]
fn a_service_that_does_not_come_up_is_reported_and_the_session_goes_on() {
    let berth = start(Berth::setup());
    let file = web(&berth.redis_image(), "    user: stranger\n").replace("httpd", "htpd");
    let session = open(&berth, &[("compose.yaml", &file)]);
    session.await_notice("the services did not come up");
    assert!(berth.cli(&["services", &session.id, "--up"]).exits(1).stderr.contains("stranger"));
    session.prompt("sed -i /stranger/d compose.yaml").ok();
    session.await_service("web", "exited");
    assert!(string(&session.services()["problem"]).contains("web exited with code 127"));
    for _ in 0..2 {
        session.prompt("true").ok();
    }
    let transcript = session.transcript();
    let notices = transcript.of_type("notice");
    assert_eq!(notices.iter().filter(|it| string(&it["text"]).contains("code 127")).count(), 1);
    session.prompt("sed -i s/htpd/httpd/ compose.yaml").ok();
    assert_eq!(session.prompt("curl -sS http://web/nsswitch.conf").text(), "hosts: files dns");
    assert_eq!(session.services()["problem"], json!(null));
}

#[test]
fn a_standby_starts_no_stack_until_it_is_claimed_and_then_reaches_it() {
    let berth = start(Berth::setup().pooled());
    let repo = berth.repo_with_services(&[("compose.yaml", &web(&berth.redis_image(), ""))]);
    let first = berth.open_with(&["--repo", &repo.path]);
    let standbys = berth.await_standbys(2);
    assert_eq!(berth.labelled("container", "berth.role=service").len(), 1);
    let containers = berth.containers();

    let claimed = berth.open_with(&["--repo", &repo.path]);
    assert!(standbys.contains(&claimed.id) && containers.contains(&claimed.container()));
    assert_eq!(claimed.sh("curl -sS http://web/nsswitch.conf").text(), "hosts: files dns");
    assert_ne!(claimed.await_service("web", "running"), first.await_service("web", "running"));
}

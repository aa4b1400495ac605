//! The units, and the daemon's side of their contract.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
};

use super::{HalfTurn, Machine};
use crate::support::{Proxy, eventually, string};

fn await_new_daemon(machine: &Machine, old_pid: &str) {
    eventually("another daemon starts", || ![old_pid, "0"].contains(&machine.service("MainPID").as_str()));
    machine.await_service("ActiveState", "active");
}

#[test]
fn a_turn_survives_a_restart_a_kill_the_watchdog_and_a_stop() {
    let machine = Machine::with_package();
    let session = machine.berth.open();
    let turn = HalfTurn::start(&session);

    let pid = machine.service("MainPID");
    machine.sh("systemctl restart berth");
    await_new_daemon(&machine, &pid);

    let pid = machine.service("MainPID");
    machine.sh(&format!("kill -KILL {pid}"));
    await_new_daemon(&machine, &pid);

    machine.sh("mkdir /run/systemd/system/berth.service.d; cd /run/systemd/system/berth.service.d
        printf '[Service]\nWatchdogSec=3\nLimitCORE=0\n' >watchdog.conf
        systemctl daemon-reload; systemctl restart berth");
    let fed = machine.service("WatchdogTimestampMonotonic");
    eventually("the watchdog is fed", || machine.service("WatchdogTimestampMonotonic") != fed);
    let pid = machine.service("MainPID");
    machine.sh(&format!("kill -STOP {pid}"));
    await_new_daemon(&machine, &pid);
    machine.sh("journalctl --sync; journalctl --unit=berth | grep \"result 'watchdog'\"");

    // The follower is what starts it again.
    let pid = machine.service("MainPID");
    machine.berth.cli(&["stop"]).ok();
    await_new_daemon(&machine, &pid);

    turn.finish();
}

#[test]
fn a_stopped_daemon_stays_stopped_until_a_client_comes_and_that_client_waits() {
    let machine = Machine::with_package();
    machine.berth.cli(&["stop"]).ok();
    machine.await_service("SubState", "dead");
    assert_eq!(machine.service("Result"), "success");

    machine.sh("mkdir /run/systemd/system/berth.service.d; cd /run/systemd/system/berth.service.d
        printf '[Service]\nExecStartPre=sh -c \"until [ -e /run/go ]; do sleep 0.05; done\"\n' >slow.conf
        systemctl daemon-reload");
    // `send` makes one attempt, so only the socket's queue can carry it through.
    let mut client = machine.berth.spawn(&["send", "/", "ping"]);
    machine.await_service("SubState", "start-pre");
    assert!(client.is_running());
    machine.sh("touch /run/go");
    client.finish().ok();
    machine.await_service("SubState", "running");

    machine.sh("rm /run/go; systemctl restart --no-block berth");
    machine.await_service("SubState", "start-pre");
    let client = machine.berth.spawn(&["send", "/", "ping"]);
    eventually("the client is in the socket's queue", || {
        machine.sh("grep -c /run/berth.sock /proc/net/unix") == "2"
    });
    machine.sh("touch /run/go");
    client.finish().ok();
}

#[test]
fn readiness_follows_adoption_and_does_not_need_docker() {
    let proxy = Proxy::start();
    fs::set_permissions(proxy.socket(), Permissions::from_mode(0o660)).unwrap();
    let machine = Machine::boot(&proxy.socket());
    machine.install();
    assert_eq!(machine.sh("systemctl is-active docker"), "active");
    let session = machine.berth.open();
    let turn = HalfTurn::start(&session);

    let census = proxy.hold("GET", "/containers/json");
    let listings = proxy.count("GET", "/containers/json");
    machine.sh("systemctl restart --no-block berth");
    proxy.await_count("GET", "/containers/json", listings + 1);
    machine.berth.cli(&["send", "/", "status"]).ok();
    assert_eq!(machine.service("ActiveState"), "activating");
    drop(census);
    machine.await_service("ActiveState", "active");

    let pid = machine.service("MainPID");
    proxy.cut();
    machine.sh("systemctl stop docker");
    assert_eq!(machine.service("MainPID"), pid);
    machine.sh("systemctl restart berth");
    turn.finish();
}

#[test]
fn a_reload_reports_a_bad_config_and_the_journal_has_the_fields() {
    let machine = Machine::with_package();
    let chaos = || machine.berth.json(&["send", "/", "status"])["detail"]["chaos"] == true;
    let pid = machine.service("MainPID");
    machine.sh("echo 'chaos = true' >/etc/berth/config.toml; systemctl reload berth");
    assert!(chaos());

    machine.sh("echo 'choas = false' >/etc/berth/config.toml");
    machine.try_sh("systemctl reload berth").exits(1);
    assert!(chaos());
    let errors = machine.journal("PRIORITY=3");
    let cause = string(&errors[0]["BERTH_CAUSE"]);
    assert!(cause.starts_with("/etc/berth/config.toml:1:"), "{cause}");
    assert!(string(&errors[0]["MESSAGE"]).contains(&cause), "{errors:?}");

    machine.sh(&format!(": >/etc/berth/config.toml; kill -HUP {pid}"));
    eventually("SIGHUP reloads the config", || !chaos());
    assert_eq!(machine.service("MainPID"), pid);

    let session = machine.berth.open();
    let entries = machine.journal(&format!("BERTH_SESSION={}", session.id));
    assert_eq!(entries[0]["SYSLOG_IDENTIFIER"], "berth");
}

#[test]
fn a_daemon_that_cannot_start_tells_its_clients_why_and_does_not_loop() {
    let machine = Machine::with_package();
    let session = machine.berth.open();
    let container = session.container();
    for (file, damage, cause) in [
        ("/etc/berth/config.toml", "echo 'chaos = 1' >", "config.toml:1"),
        ("/var/lib/berth/berth.db", "truncate -s 100", "damaged"),
    ] {
        machine.sh(&format!("systemctl stop berth.service; cp {file} /run/good; {damage} {file}"));
        machine.try_sh("systemctl start berth").exits(1);
        machine.berth.cli(&["ls"]).refuses(1, &["can't start", cause]);
        // More than systemd's limits on starts and on activations allow, if each were one.
        let refusals =
            machine.sh(&format!("for _ in $(seq 30); do berth ls 2>&1 || :; done | grep -c {cause}"));
        assert_eq!(refusals, "30");
        machine.await_service("ActiveState", "failed");
        assert_eq!(machine.service("NRestarts"), "0");
        assert!(machine.service("StatusText").contains(cause));

        machine.sh(&format!("cp /run/good {file}"));
        assert_eq!(session.container(), container);
    }
}

#[test]
fn the_user_service_keeps_a_turn_through_a_restart_and_a_kill() {
    let mut machine = Machine::with_package();
    machine.sh("systemctl disable --now berth.socket berth.service; systemctl start bob");
    machine.log_in("bob");
    let systemctl = |arguments: &str| {
        machine.sh_as("bob", &format!("XDG_RUNTIME_DIR=/run/user/4102 systemctl --user {arguments}"))
    };
    systemctl("enable --now berth");
    let session = machine.berth.open();
    assert!(session.workspace().starts_with(machine.shared.join("bob/.local/state/berth")));
    let turn = HalfTurn::start(&session);
    systemctl("reload berth");
    systemctl("restart berth");
    systemctl("kill --signal=KILL berth");
    turn.finish();
    assert_eq!(systemctl("show --value --property=NRestarts berth"), "1");
}

//! The .deb, through dpkg.

use super::{HalfTurn, Machine};
use crate::support::docker;

#[test]
fn the_package_installs_a_sandboxed_service_that_does_the_main_job() {
    let machine = Machine::with_package();
    assert_eq!(machine.sh("systemctl is-enabled berth.socket berth.service"), "enabled\nenabled");
    assert_eq!(machine.berth.text(&["run", "--agent", "shell", "id -u"]), machine.sh("id -u berth"));
    assert_eq!(machine.sh("stat -c '%a %G' /run/berth.sock /etc/berth"), "660 berth\n750 berth");
    machine
        .sh("cd /usr/share; zgrep -q '^.TH' man/man1/berth.1.gz; bash -n bash-completion/completions/berth
        grep -q BERTH_COMPLETE zsh/vendor-completions/_berth; grep -q BERTH_COMPLETE fish/vendor_completions.d/berth.fish");

    // systemd goes on without a sandbox that it can't set up, which would leave the hardening untested.
    let daemon = format!("/proc/{}", machine.service("MainPID"));
    let status = machine.sh(&format!("cat {daemon}/status"));
    assert!(status.contains("NoNewPrivs:\t1") && status.contains("CapBnd:\t0000000000000000"), "{status}");
    machine.sh(&format!("grep -q ' /tmp ro,' {daemon}/mountinfo"));

    for manager in ["system", "user"] {
        let units = format!("/usr/lib/systemd/{manager}/berth.*");
        let verify = format!("XDG_RUNTIME_DIR=/run systemd-analyze verify --{manager} --man=no {units} 2>&1");
        assert_eq!(machine.sh(&verify), "");
    }
}

#[test]
fn upgrading_removing_and_purging_leave_a_turn_and_its_data_alone() {
    let machine = Machine::with_package();
    let session = machine.berth.open();
    let turn = HalfTurn::start(&session);
    let socket = || machine.sh("systemctl show --property=InvocationID berth.socket");

    machine.sh("echo 'chaos = true' >/etc/berth/config.toml");
    let (old_pid, old_socket) = (machine.service("MainPID"), socket());
    machine.install();
    assert_ne!(machine.service("MainPID"), old_pid);
    assert_eq!(socket(), old_socket);
    assert_eq!(machine.berth.json(&["send", "/", "status"])["detail"]["chaos"], true);

    machine.sh("dpkg --remove berth; test -e /etc/berth/config.toml; test ! -e /run/berth.sock");
    assert_eq!(machine.service("MainPID"), "0");
    machine.sh("dpkg --purge berth; test ! -e /etc/berth");
    assert_eq!(machine.sh("find /etc/systemd -name 'berth*'"), "");
    assert!(docker::is_running(&turn.container));

    machine.install();
    turn.finish();
}

#[test]
fn a_stopped_daemons_database_is_one_file_and_an_old_copy_loses_no_session() {
    let machine = Machine::with_package();
    let known = machine.berth.open();
    known.prompt("echo before").ok();
    let stopped = |script: &str| {
        machine.sh(&format!("systemctl stop berth.socket berth.service; {script}; systemctl start berth"))
    };
    stopped("cp /var/lib/berth/berth.db /run/backup");
    let later = machine.berth.open();
    later.prompt("echo work >file").ok();

    stopped(
        "rm -f /var/lib/berth/berth.db*; install -o berth -g berth -m 600 /run/backup /var/lib/berth/berth.db",
    );
    known.transcript().assert_completed(1, "before\n");
    assert_eq!(later.show()["recovered"], true);
    assert_eq!(later.sh("cat file").text(), "work");
}

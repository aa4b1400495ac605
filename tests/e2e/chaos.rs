//! A short campaign, and the crash sweep.

use std::{collections::BTreeSet, env, fs};

use berth::chaos::sweep;

use crate::support::*;

/// Every durable write and outside effect in the life of a session. The sweep must die before and after each.
const EFFECTS: &str = include_str!("chaos/effects.txt");

fn campaign(berth: &Berth, arguments: &[&str]) -> Process {
    let mut command = berth.command(&[&["chaos", "run"], arguments].concat());
    Process::spawn(command.env("TMPDIR", berth.dir("scratch")))
}

/// The `berth.install` label of the campaign's containers, once it has one.
fn scratch_installation(berth: &Berth) -> String {
    eventually_some("the campaign has a container", || {
        let hosts = fs::read_dir(berth.dir("scratch")).unwrap().next()?.unwrap().path().join("state/hosts");
        let found = docker::text(&["ps", "--quiet", "--filter", &format!("volume={}", hosts.display())]);
        let label = ["inspect", "--format", r#"{{index .Config.Labels "berth.install"}}"#];
        let inspected = docker::cli(&[&label[..], &[found.lines().next()?]].concat());
        (inspected.code == 0).then(|| inspected.text())
    })
}

#[track_caller]
fn assert_gone(berth: &Berth, install: &str) {
    let filter = format!("label=berth.install={install}");
    assert_eq!(docker::text(&["ps", "--all", "--quiet", "--filter", &filter]), "");
    assert_eq!(fs::read_dir(berth.dir("scratch")).unwrap().count(), 0);
}

#[test]
fn a_campaign_finds_no_violation_spares_the_users_sessions_and_cleans_up_even_if_interrupted() {
    let berth = Berth::start();
    let session = berth.open();
    let (container, gate) = (session.container(), session.gate());
    let follower = session.follow(&format!("{gate}; echo spared"));

    let interrupted = campaign(&berth, &["--duration", "10m"]);
    let install = scratch_installation(&berth);
    interrupted.signal(Signal::INT);
    interrupted.finish().exits(130);
    assert_gone(&berth, &install);

    let mut whole = campaign(&berth, &["--json", "--seed", "1", "--faults", "300"]);
    let install = scratch_installation(&berth);
    // It has deadlines of its own, which are longer than a test's.
    while whole.is_running() {
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    let finished = whole.finish();
    let report = finished.json_lines().pop().unwrap_or_else(|| panic!("{finished}"));
    let history: Vec<_> = report["history"].as_array().unwrap().iter().map(string).collect();
    assert_eq!(report["violations"], json!([]), "{}", history.join("\n"));
    assert_eq!((finished.code, &report["seed"], &report["faults"]), (0, &json!(1), &json!(300)));
    assert!(report["turns"].as_u64() > Some(10), "{report}");
    for kind in report["recoveries"].as_array().unwrap() {
        assert!(kind["count"].as_u64() > Some(0), "{report}");
    }
    assert_eq!(report["resources"].as_array().unwrap().len(), 2);
    assert_gone(&berth, &install);

    gate.open();
    assert_eq!((follower.finish().text().as_str(), session.container()), ("spared", container));
    assert!(berth.tree().iter().all(|actor| actor["restarts"] == 0));
}

#[tokio::test]
#[ignore = "slow"]
async fn slow_a_crash_before_or_after_any_write_or_effect_breaks_no_promise() {
    let thorough = env::var_os("BERTH_THOROUGH").is_some();
    let swept = sweep::run(BINARY.as_ref(), thorough).await.unwrap();
    println!("{} crashes at {:#?}", swept.crashes, swept.points);
    assert_eq!(swept.violations, [], "{}", swept.history.join("\n"));
    let points = EFFECTS.lines().flat_map(|effect| [format!("before {effect}"), format!("after {effect}")]);
    let missed: BTreeSet<_> = points.filter(|point| !swept.points.contains(point)).collect();
    assert!(missed.is_empty(), "never reached: {missed:#?}");
}

#[test]
fn a_helper_that_a_crash_cut_off_is_cleared_away() {
    let proxy = Proxy::start();
    let berth = Berth::setup().docker_host(proxy.host()).start();
    let session = berth.open();
    let filter = format!("label=berth.session={}", session.id);
    let leftovers = || {
        let scratch = fs::read_dir(session.run_dir(1).parent().unwrap()).unwrap().count();
        (docker::text(&["ps", "--all", "--quiet", "--filter", &filter]).lines().count(), scratch)
    };
    berth.cli(&["sleep", &session.id]).ok();

    let (hold, diff) = (proxy.hold("POST", "/start"), berth.spawn(&["diff", &session.id]));
    proxy.await_count("POST", "/start", 2);
    drop(diff);
    berth.kill();
    proxy.cut();
    drop(hold);
    assert_eq!(leftovers(), (1, 1));

    proxy.restore();
    berth.serve();
    eventually("the helper and its directory are gone", || leftovers() == (0, 0));
}

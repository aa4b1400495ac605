use std::process::Command;

use super::*;

fn fetch(url: &str) -> String {
    let mut curl = Command::new("curl");
    Process::spawn(curl.env_clear().args(["-q", "--silent", "--location", "--fail", url])).finish().stdout
}

#[test]
fn standbys_go_first_then_agents_then_their_stacks_and_a_preview_outlives_its_agent() {
    let config = format!("{OFFLINE}[profiles.spare]\nnetwork = 'none'\nwarm = 1\ninstall = ['{}']", hold(40));
    let berth = Berth::setup().config(&config).start();
    berth.provide_compose();
    let service = format!("{}; echo up >/dev/shm/index.html; exec httpd -f -h /dev/shm", hold(40));
    let compose =
        format!("services:\n  web: {{image: {}, command: [sh, -c, '{service}']}}", berth.busybox_image());
    let repo = berth.repo_with_services(&[("compose.yaml", &compose)]);
    let [older, newer] = [(); 2].map(|()| {
        let session = berth.open_with(&["--agent", "shell", "--repo", &repo.path]);
        session.await_service("web", "running");
        session.prompt(&hold(40)).ok();
        session
    });
    let urls = [&older, &newer].map(|session| berth.text(&["preview", &session.id, "web:80"]));
    eventually("both previews answer", || urls.iter().all(|url| fetch(url) == "up\n"));
    let standby = berth.await_standbys(1).remove(0);

    let plan = berth.send("/enforcer", "plan", json!({"budget": "6m"}));
    let picks: Vec<_> =
        plan["picks"].as_array().unwrap().iter().map(|it| json!([it["tier"], it["session"]])).collect();
    let order = [
        ("standby", &standby),
        ("agent", &older.id),
        ("agent", &newer.id),
        ("stack", &older.id),
        ("stack", &newer.id),
    ];
    assert_eq!(json!(picks), json!(order), "{plan}");

    // Each of those holds 40 MiB, so one is enough for a budget that is 20 short.
    let squeeze = |mib: u64| {
        let used = sample(&berth)["usage"]["used"].as_u64().unwrap() / MIB;
        let view = set_budget(&berth, used - mib);
        assert_ne!(view["usage"]["level"], "over", "{view}");
        ["standbys", "agents", "stacks"].map(|tier| view["reclaimed"][tier].as_u64().unwrap())
    };
    assert_eq!(squeeze(35), [1, 0, 0]);
    assert!(!berth.home.join("workspaces").join(&standby).exists());
    // There will be room for another now and then, which would confuse the counts.
    berth.send("/pool", "resize", json!({"warm": 0}));
    assert_eq!(squeeze(20), [1, 1, 0]);
    assert_eq!([older.state(), newer.state()], ["asleep", "idle"]);
    assert_eq!((fetch(&urls[0]).as_str(), older.state().as_str()), ("up\n", "asleep"));

    // One pass goes on from an agent to a stack.
    assert_eq!(squeeze(60), [1, 2, 1]);
    older.await_notice("the services are stopped: it was idle and memory was short");
    assert_eq!((older.services()["state"].as_str(), fetch(&urls[1]).as_str()), (Some("down"), "up\n"));

    set_budget(&berth, 1024);
    assert_eq!(older.prompt("curl -sS --retry 20 --retry-all-errors http://web/").text(), "up");
}

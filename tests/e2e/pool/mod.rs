//! The warm pool: what a claim gets, what it costs, and what bounds the warming.

mod crashes;
mod staleness;

use std::{collections::BTreeSet, fs};

use crate::support::{source::Source, *};

const NEW: [&str; 3] = ["new", "--agent", "shell"];

/// With no gateway to start, since these tests make many containers.
fn config(profile: &str) -> String {
    format!("[profiles.default]\nnetwork = 'none'\n{profile}\n")
}

fn setup(profile: &str) -> Setup {
    Berth::setup().config(&config(profile)).pooled()
}

fn resize(berth: &Berth, warm: usize) {
    berth.send("/pool", "resize", json!({"warm": warm}));
}

fn container_of(berth: &Berth, id: &str) -> String {
    string(&berth.send(&format!("/pool/{id}"), "show", json!({}))["container"]["id"])
}

#[track_caller]
fn await_problem(berth: &Berth, text: &str) {
    eventually(&format!("the pool says {text:?}"), || {
        berth.pool()["kinds"][0]["problem"].to_string().contains(text)
    });
}

/// Asserts that the directories and the containers are those of these sessions and standbys, and no more.
#[track_caller]
fn assert_only(berth: &Berth, ids: &[String]) {
    for base in ["workspaces", "sessions"] {
        let entries = fs::read_dir(berth.home.join(base)).unwrap();
        let found: BTreeSet<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        assert_eq!(found, ids.iter().cloned().collect(), "in {base}");
    }
    assert_eq!(berth.containers().len(), ids.len());
}

#[test]
fn a_standby_is_hidden_until_a_claim_that_needs_no_docker_makes_it_a_session() {
    let proxy = Proxy::start();
    let berth = setup("warm = 2").docker_host(proxy.host()).start();
    let standbys = berth.await_standbys(2);
    assert_eq!(berth.sessions(), [] as [Value; 0]);
    for selector in [&standbys[0], &standbys[0][..6]] {
        berth.cli(&["show", selector]).refuses(1, &["no session"]);
    }
    let actor = format!("/pool/{}", standbys[0]);
    berth.cli(&["send", &actor, "exec", r#"{"argv": ["touch", "used"]}"#]).refuses(1, &["standby"]);
    let container = container_of(&berth, &standbys[0]);

    let frozen = ["GET", "HEAD", "POST", "DELETE"].map(|method| proxy.hold(method, "/"));
    let open = json!({"agent": "shell", "name": "first", "key": "once"});
    let session = berth.session(&string(&berth.send("/sessions", "open", open.clone())["id"]));
    assert_eq!((&session.id, session.container()), (&standbys[0], container));
    assert_eq!(berth.text(&["exec", "first", "--", "ls"]), "");
    assert_eq!(session.prompt("git branch --show-current").text(), format!("berth/{}", session.id));
    assert!(berth.actor(&actor).is_none() && berth.actor(&session.path("/stream")).is_some());

    // Neither of these may use up the other standby.
    assert_eq!(berth.send("/sessions", "open", open)["id"], session.id);
    berth.cli(&["new", "--name", "first"]).refuses(1, &["already named"]);
    drop(frozen);
    assert!(berth.await_standbys(2).contains(&standbys[1]));

    berth.cli(&["send", "/pool", "resize", r#"{"warm": 65}"#]).refuses(1, &["at most 64"]);
    berth.cli(&["send", "/pool", "resize", r#"{"warm": 1, "profile": "defalt"}"#]).refuses(1, &["default"]);
    assert_eq!(berth.send("/pool", "retire", json!({"id": session.id})), false);
    assert_eq!(berth.send("/pool", "retire", json!({"id": standbys[1]})), true);
    assert!(!berth.home.join("workspaces").join(&standbys[1]).exists());
    resize(&berth, 0);
    berth.await_standbys(0);
    assert_only(&berth, &[session.id]);
}

#[test]
fn twenty_claims_on_a_pool_of_three_get_twenty_fresh_containers_and_cause_no_cascade() {
    let proxy = Proxy::start();
    let berth = setup("warm = 3").docker_host(proxy.host()).start();
    let standbys = berth.await_standbys(3);
    let starts = proxy.hold("POST", "/start");
    let opens: Vec<_> = (0..20).map(|_| berth.spawn(&NEW)).collect();
    proxy.await_count("POST", "/start", 20);
    assert_eq!(berth.pool()["hits"], 3);
    drop(starts);

    let mut ids: Vec<_> = opens.into_iter().map(|open| open.finish().text()).collect();
    assert!(standbys.iter().all(|standby| ids.contains(standby)));
    for id in &ids {
        berth.session(id).sh("mkdir mark ~/mark /tmp/mark").ok();
    }
    let containers: BTreeSet<_> =
        berth.sessions().iter().map(|view| string(&view["container"]["id"])).collect();
    assert_eq!(containers.len(), 20);
    ids.extend(berth.await_standbys(3));
    assert_only(&berth, &ids);
    assert_eq!(proxy.count("POST", "/containers/create"), 23);
}

#[test]
fn warming_yields_to_a_cold_start_is_bounded_and_is_awaited_by_a_claim() {
    let proxy = Proxy::start();
    let berth = setup("warm = 0").docker_host(proxy.host()).start();
    let starts = proxy.hold("POST", "/start");
    let cold = berth.spawn(&NEW);
    proxy.await_count("POST", "/start", 1);
    resize(&berth, 3);
    // Nothing shows that the pool is holding back, so it is given a few times its pause to go wrong.
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert_eq!(berth.pool()["standbys"], json!([]));

    resize(&berth, 0);
    drop(starts);
    cold.finish().ok();
    let starts = proxy.hold("POST", "/start");
    resize(&berth, 3);
    proxy.await_count("POST", "/start", 3);
    let claim = berth.spawn(&NEW);
    eventually("the claim waits", || berth.status("/pool")["waiting_claims"] == 1);
    let warming = berth.pool()["standbys"].take();
    assert_eq!(warming.as_array().unwrap().len(), 2);
    drop(starts);
    assert!(warming.to_string().contains(&claim.finish().text()));
}

#[test]
fn standbys_that_keep_dying_are_given_up_and_sessions_still_open() {
    let berth = setup("").start();
    let mut dead = Vec::new();
    for _ in 0..3 {
        dead.extend(berth.await_standbys_other_than(1, &dead));
        docker::text(&["kill", &container_of(&berth, dead.last().unwrap())]);
    }
    berth.await_standbys(0);
    let session = berth.open();
    let problem = string(&berth.pool()["kinds"][0]["problem"]);
    assert!(problem.contains("keep failing") && problem.contains("code 137"), "{problem}");
    assert_only(&berth, &[session.id]);
    resize(&berth, 1);
    berth.await_standbys(1);
}

#[test]
fn a_standby_has_its_install_run_once_and_none_is_made_if_that_fails_or_the_disk_is_short() {
    let berth = setup("install = ['echo ran >>~/installs']").start();
    let standby = berth.await_standbys(1).remove(0);
    assert_eq!(
        fs::read_to_string(berth.home.join(format!("sessions/{standby}/home/installs"))).unwrap(),
        "ran\n"
    );
    let session = berth.open();
    assert_eq!((&session.id, session.prompt("cat ~/installs").text()), (&standby, "ran".into()));

    for (settings, problem) in [
        (config("install = ['exit 3']"), "keep failing: its install failed"),
        (format!("min_free_disk = '100000 TiB'\n{}", config("")), "min_free_disk"),
    ] {
        berth.write_config(&settings);
        berth.send("/", "reload", json!({}));
        await_problem(&berth, problem);
        berth.await_standbys(0);
        assert_only(&berth, std::slice::from_ref(&standby));
    }
}

#[test]
fn a_short_disk_stops_the_prefetch_and_prune_frees_what_a_repositorys_standby_holds() {
    let berth = setup("").start();
    let source = Source::new(&berth, "one");
    let session = berth.open_with(&["--repo", &source.path]);
    let commit = string(&session.show()["base"]);
    let standby = berth.await_repo_standby(&commit);
    let mut others = berth.await_standbys(2);
    others.retain(|id| *id != standby);
    berth.cli(&["rm", &session.id]).ok();

    berth.write_config(&format!("min_free_disk = '100000 TiB'\n{}", config("")));
    berth.send("/", "reload", json!({}));
    source.commit("two");
    berth.send("/pool", "refresh", json!({}));
    eventually("the pool says why", || {
        berth.pool()["kinds"][1]["problem"].to_string().contains("min_free_disk")
    });
    assert_eq!(berth.pool()["kinds"][1]["commit"], commit);

    let pruned = berth.json(&["prune"]);
    assert_eq!(pruned["standbys"], json!([standby]));
    let caches = ["repo_caches", "dependency_caches"].map(|kind| pruned[kind].as_array().unwrap().len());
    assert_eq!(caches, [1, 1], "{pruned}");
    assert_only(&berth, &others);
    berth.stop();
    berth.serve();
    assert_eq!(berth.pool()["kinds"].as_array().unwrap().len(), 1);
}

#[test]
fn no_standby_is_made_while_memory_is_over_the_line() {
    let berth = setup("warm = 0").start();
    let session = berth.open();
    session.sh("head -c 30M /dev/zero >/dev/shm/ballast").ok();
    berth.cli(&["pin", &session.id]).ok();
    berth.send("/enforcer", "budget", json!({"size": "20m"}));
    resize(&berth, 1);
    await_problem(&berth, "memory is short");
    assert_only(&berth, &[session.id]);

    berth.send("/enforcer", "budget", json!({}));
    resize(&berth, 1);
    berth.await_standbys(1);
}

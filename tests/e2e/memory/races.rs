//! A pass that meets a prompt, or a crash.

use std::{thread, time::Duration};

use super::*;

const SESSIONS: usize = 4;
const ROUNDS_EACH: u64 = 50;

/// Without the CLI, whose start would take longer than the race.
#[track_caller]
fn post(berth: &Berth, path: &str, message: &str, arguments: Value) -> Value {
    berth.post(&format!("/v1/actors{path}/{message}"), &arguments.to_string()).json()
}

#[test]
#[ignore = "slow"]
fn slow_a_prompt_that_races_a_reclaim_is_never_lost() {
    let berth = &Berth::setup().config(OFFLINE).start();
    let sessions = [(); SESSIONS].map(|()| berth.open());
    let mut containers = sessions.each_ref().map(|session| {
        session.sh(&hold(8)).ok();
        json!(session.container())
    });
    // Each prompt's delay homes in on the moment at which its session decides.
    let mut delays = [Duration::from_millis(20); SESSIONS];
    for round in 1..=ROUNDS_EACH {
        thread::scope(|scope| {
            scope.spawn(|| post(berth, "/enforcer", "budget", json!({"size": "6m"})));
            thread::scope(|scope| {
                for (session, delay) in sessions.iter().zip(delays) {
                    scope.spawn(move || {
                        thread::sleep(delay);
                        let text = format!("{}; echo {round} | tee -a ~/rounds", hold(8));
                        post(berth, &session.path(""), "prompt", json!({"text": text}));
                    });
                }
            });
            post(berth, "/enforcer", "budget", json!({}));
        });
        post(berth, "/enforcer", "budget", json!({}));
        for ((session, container), delay) in sessions.iter().zip(&mut containers).zip(&mut delays) {
            let mut view = eventually_some("the turn ends", || {
                Some(post(berth, &session.path(""), "show", json!({})))
                    .filter(|view| view["last_turn"]["turn"] == round && view["state"] != "busy")
            });
            let was_reclaimed = view["container"]["id"] != *container;
            *delay = delay.mul_f64(if was_reclaimed { 0.6 } else { 1.2 });
            *container = view["container"]["id"].take();
            if container.is_null() {
                session.sh(&hold(8)).ok();
                *container = json!(session.container());
            }
        }
    }

    let (mut prompt_first, mut reclaim_first) = (0, 0);
    for session in &sessions {
        let transcript = session.transcript();
        for turn in 1..=ROUNDS_EACH {
            transcript.assert_completed(turn, &format!("{turn}\n"));
            let [queued, started] = ["prompt_queued", "turn_started"]
                .map(|kind| transcript.of_turn(kind, turn)[0]["seq"].as_u64());
            let sleeps = transcript.of_type("asleep");
            let met_a_teardown =
                sleeps.iter().any(|event| (queued..started).contains(&event["seq"].as_u64()));
            *if met_a_teardown { &mut reclaim_first } else { &mut prompt_first } += 1;
        }
        assert_eq!(session.sh("cat ~/rounds").ok().stdout, numbers(1..=ROUNDS_EACH as u32));
    }
    assert!(prompt_first >= 10 && reclaim_first >= 10, "{prompt_first} and {reclaim_first}");
}

#[test]
fn a_pass_that_is_killed_at_any_step_takes_what_it_needs_once_and_loses_nothing() {
    let proxy = Proxy::start();
    let config = format!("memory_budget = '60m'\n{OFFLINE}{SCRIPTED_AGENT}");
    let berth = Berth::setup().docker_host(proxy.host()).config(&config).start();
    let (victim, bystander) = (berth.open_scripted(), berth.open());
    let container = bystander.container();
    let kill_actors = || {
        for path in ["/enforcer/meter", "/enforcer/reclaim", "/enforcer"] {
            let restarts = || {
                berth
                    .actor(path)
                    .filter(|actor| actor["state"] == "running")
                    .map(|actor| actor["restarts"].as_u64())
            };
            let before = eventually_some("it runs", restarts);
            berth.cli(&["chaos", "kill", path]).ok();
            eventually("it restarts", || restarts() > Some(before));
        }
    };
    let kill_daemon = || {
        berth.kill();
        berth.spawn_daemon();
        eventually("the daemon listens", || berth.connect().is_ok());
    };
    type Step<'a> = (Option<(&'a str, &'a str)>, &'a dyn Fn());
    let steps: [Step; 5] = [
        (Some(("GET", "/containers/json?all=false")), &kill_actors),
        // Between the two probes of the worker.
        (None, &kill_actors),
        (Some(("POST", "/stop")), &kill_actors),
        (Some(("DELETE", "/containers/")), &kill_actors),
        (Some(("POST", "/stop")), &kill_daemon),
    ];
    for (round, (request, kill)) in (1..).zip(steps) {
        victim.prompt(&format!("echo {round} >>rounds; {}; say {round}; result", hold(40))).ok();
        let before = request.map(|(method, path)| (method, path, proxy.count(method, path)));
        let held = request.map(|(method, path)| proxy.hold(method, path));
        bystander.sh(&hold(30)).ok();
        let _asking = berth.spawn(&["send", "/enforcer", "sample"]);
        match before {
            Some((method, path, count)) => proxy.await_count(method, path, count + 1),
            None => eventually("a pass begins", || {
                berth.status("/enforcer")["stage"] == "passing" || victim.state() == "asleep"
            }),
        }
        kill();
        drop(held);

        victim.await_state("asleep");
        assert_eq!(sample(&berth)["usage"]["level"], "normal");
        assert_eq!((reasons_for_sleep(&victim).len(), berth.containers()), (round, vec![container.clone()]));
        victim.transcript().assert_completed(round as u64, &format!("{round}\n"));
        bystander.sh(&hold(0)).ok();
    }
    assert_eq!(victim.sh("cat rounds").ok().stdout, numbers(1..=5));

    let view = set_budget(&berth, 500);
    kill_actors();
    let after = sample(&berth);
    assert_eq!((&after["usage"]["capacity"], &after["reclaimed"]), (&json!(500 * MIB), &view["reclaimed"]));
}

#[test]
fn a_standby_that_is_slow_to_start_does_not_hold_up_a_pass() {
    let proxy = Proxy::start();
    let berth = Berth::setup().docker_host(proxy.host()).config(OFFLINE).start();
    let idle = berth.open();
    idle.sh(&hold(30)).ok();
    let _stuck = proxy.hold("POST", "/containers/create");
    berth.send("/pool", "resize", json!({"warm": 1}));
    proxy.await_count("POST", "/containers/create", 2);

    // Its command's connection may take a moment to close.
    set_budget(&berth, 20);
    eventually("the session is reclaimed", || sample(&berth)["reclaimed"]["agents"] == 1);
    assert_eq!(berth.pool()["standbys"][0]["stage"], "starting");
}

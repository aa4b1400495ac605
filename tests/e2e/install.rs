//! berth.toml, installs and the package cache.

use std::fs;

use crate::support::{Berth, Session, Transcript, eventually_some, json, source::Source, string};

const OFFLINE: &str = "[profiles.default]\nnetwork = 'none'\n";

fn commit<'a>(berth: &'a Berth, name: &str, files: &[(&str, &str)]) -> Source<'a> {
    let source = Source::empty(berth, name);
    for (name, text) in files {
        fs::write(format!("{}/{name}", source.path), text).unwrap();
    }
    source.sh("git add .; git commit -qm first");
    source
}

fn outcomes(session: &Session) -> Vec<String> {
    session.transcript().of_type("install_finished").iter().map(|end| string(&end["outcome"])).collect()
}

fn log(transcript: &Transcript) -> String {
    transcript.of_type("install_output").iter().map(|event| string(&event["text"])).collect()
}

#[test]
fn an_install_runs_again_only_when_its_inputs_change_and_is_never_unsaved_work() {
    let berth = Berth::setup().config(&format!("{OFFLINE}install = ['false']")).start();
    let toml = "\u{feff}memory = '900g'\r\ninstall = [\r\n'mkdir -p node_modules; echo made | tee .env',\r\n\
                'sleep 0.2; cp yarn.lock node_modules/version']\r\n";
    let source = commit(&berth, "app", &[("berth.toml", toml), ("yarn.lock", "1")]);
    let version = |session: &Session| session.sh("cat node_modules/version").text();

    let opened = berth.cli(&["new", "--agent", "shell", "--repo", &source.path]).ok();
    for said in ["berth.toml: memory is ignored", "\nmade\n", "install completed"] {
        assert!(opened.stderr.contains(said), "{}", opened.stderr);
    }
    let session = berth.session(opened.stdout.trim());
    assert_eq!(version(&session), "1");
    assert_ne!(crate::support::docker::inspect(&session.container())["HostConfig"]["Memory"], 900_u64 << 30);
    assert_eq!(berth.send(&session.path("/lease"), "unsaved", json!({})), json!([]));

    berth.text(&["archive", &session.id]);
    berth.text(&["unarchive", &session.id]);
    assert_eq!(session.prompt("printf 2 > yarn.lock").text(), "");
    assert_eq!(outcomes(&session), ["completed"]);
    assert_eq!(session.sh("git show --name-only --format=").text(), "yarn.lock");

    // A turn and a command that wakes the session both see what the lock file now says.
    assert_eq!(session.prompt("cat node_modules/version; printf 3 > yarn.lock").text(), "2");
    berth.text(&["sleep", &session.id]);
    assert_eq!(version(&session), "3");
    assert_eq!(outcomes(&session).len(), 3);

    session.sh("printf 'install = []\\ninstal = 1' > berth.toml").ok();
    let turn = session.prompt("echo usable").ok();
    assert!(turn.stderr.contains(r#"berth.toml:2: instal: there is no such key; did you mean "install"?"#));
    assert_eq!(turn.stdout, "usable\n");
    berth.cli(&["install", &session.id]).refuses(1, &["berth.toml:2"]);
}

#[test]
fn an_install_outlives_the_daemon_and_a_failed_one_leaves_the_session_usable() {
    let berth = Berth::setup().create();
    let (directory, env_file) = (berth.dir("project"), berth.dir("keys").join("env"));
    fs::write(&env_file, "NPM_TOKEN=registry-token\nANTHROPIC_API_KEY=dummy-agent-key").unwrap();
    berth.write_config(&format!(
        "chaos = true\n{OFFLINE}env_file = {env_file:?}\ninstall = ['echo \"began $NPM_TOKEN.$ANTHROPIC_API_KEY\"',
         'until rm go 2>/dev/null; do sleep 0.05; done; echo ended', 'test -e fixed']"
    ));
    berth.serve();
    let touch = |name: &str| fs::write(directory.join(name), "").unwrap();

    let run = berth.spawn(&["run", "--agent", "shell", "--dir", directory.to_str().unwrap(), "echo turn"]);
    let waiting = |view: &serde_json::Value| view["installing"] == true && view["queued_turns"] == json!([1]);
    let view =
        eventually_some("a prompt waits for the install", || berth.sessions().into_iter().find(waiting));
    let session = berth.session(&string(&view["id"]));
    session.await_transcript("the install begins", |so_far| log(so_far).contains("began"));
    assert_eq!(session.probe()["install_running"], true);
    berth.cli(&["sleep", &session.id]).refuses(1, &["busy with an install"]);
    for actor in ["", "/container", "/stream"] {
        berth.text(&["chaos", "kill", &session.path(actor)]);
    }
    berth.kill();
    touch("go");
    session.await_spooled(1, "install_finished", 1);
    berth.serve();

    let run = run.finish().ok();
    assert_eq!(run.stdout, "turn\n");
    for said in ["began ***.\n", "\nended\n", "install failed: `test -e fixed` exited with code 1"] {
        assert!(run.stderr.contains(said), "{}", run.stderr);
    }
    assert_eq!(log(&session.transcript()), "began ***.\nended\n");
    session.transcript().assert_completed(1, "turn\n");

    // A failure left no marker, so a new container tries again.
    berth.text(&["restart", &session.id]);
    assert_eq!(session.state(), "busy");
    berth.text(&["restart", &session.id]);
    berth.text(&["interrupt", &session.id]);
    assert_eq!(outcomes(&session), ["failed", "interrupted", "interrupted"]);

    touch("go");
    berth.cli(&["install", &session.id]).exits(1);
    touch("fixed");
    touch("go");
    assert!(berth.cli(&["install", &session.id]).ok().stderr.contains("ended\n"));
    berth.text(&["restart", &session.id]);
    assert_eq!((session.state(), outcomes(&session).len()), ("idle".into(), 5));
    assert_eq!(directory.read_dir().unwrap().count(), 1);
}

#[test]
fn a_later_install_hides_no_edit_and_needs_consent_where_the_agent_does() {
    let berth = Berth::setup().config(&format!("{OFFLINE}permissions = 'ask'")).start();
    let toml = "install = ['echo began; while test -e hold; do sleep 0.05; done']";
    let source = commit(&berth, "app", &[("berth.toml", toml), (".gitignore", "hold")]);
    let session = berth.open_with(&["--agent", "shell", "--repo", &source.path]);

    fs::write(session.workspace().join("hold"), "").unwrap();
    let again = berth.spawn(&["install", &session.id]);
    session.await_transcript("it begins again", |so_far| log(so_far) == "began\nbegan\n");
    fs::write(session.workspace().join("notes"), "mine").unwrap();
    fs::remove_file(session.workspace().join("hold")).unwrap();
    again.finish().ok();
    assert_eq!(berth.send(&session.path("/lease"), "unsaved", json!({})), json!(["1 uncommitted change"]));

    session.prompt(r#"echo 'install = ["touch ran"]' > berth.toml"#).ok();
    session.prompt("test ! -e ran").ok();
    berth.text(&["restart", &session.id]);
    berth.send(&session.path(""), "await_install", json!({}));
    assert_eq!(outcomes(&session).len(), 2);
    assert!(berth.text(&["events", &session.id]).contains("an install is due"));
    berth.text(&["install", &session.id]);
    assert!(session.workspace().join("ran").exists());
}

#[test]
fn only_sessions_of_one_profile_and_remote_share_what_pip_downloaded() {
    let berth = Berth::setup().config(&format!("{OFFLINE}[profiles.other]\nnetwork = 'none'")).start();
    let files =
        [("berth.toml", "install = ['python3 index.py']"), ("index.py", include_str!("install_index.py"))];
    let (app, other) = (commit(&berth, "app", &files), Source::new(&berth, "other"));

    let sharers = ["downloads: 1", "downloads: 0"].map(|downloads| {
        let session = berth.open_with(&["--repo", &app.path]);
        let log = log(&session.transcript());
        assert!(log.contains(downloads), "{log}");
        assert_eq!(session.sh("python3 lib/greeting.py").text(), "hello");
        session
    });
    sharers[0].sh("cd ~/.cargo; touch registry/crate credentials.toml").ok();
    assert_eq!(sharers[1].sh("cd ~/.cargo; ls . registry").text(), ".:\ngit\nregistry\n\nregistry:\ncrate");
    berth.text(&["rm", &sharers[0].id]);

    fs::write(format!("{}/berth.toml", app.path), "").unwrap();
    app.sh("git commit -qam 'No install'");
    for options in [&["--repo", &other.path][..], &["--repo", &app.path, "--profile", "other"], &[], &[]] {
        let session = berth.open_with(options);
        assert_eq!(session.sh("find /dep-cache -type f; touch /dep-cache/mine").text(), "", "{options:?}");
        assert_eq!(outcomes(&session), [""; 0]);
    }
}

//! Opening a session on a repository.

mod remotes;

use std::{fs, net::TcpListener, os::unix::fs::MetadataExt, path::Path};

use remotes::{Https, Ssh};

use crate::support::{
    Berth, Process, eventually, json,
    source::{Source, configure, sh},
    string,
};

/// The commit that a session would get.
#[track_caller]
fn fetch(berth: &Berth, repo: &str, reference: Option<&str>) -> String {
    string(&berth.send("/repos", "fetch", json!({"repo": repo, "ref": reference})))
}

/// Asserts the code of the refusal, that nothing is left of the attempt, and gives the message.
#[track_caller]
fn refused(berth: &Berth, options: &[&str], code: &str) -> String {
    let on_disk = || sh(berth, &berth.home, "ls -A repos sessions workspaces");
    let before = (on_disk(), berth.sessions().len());
    let mut refusal = berth.cli_json(&[&["new"], options].concat());
    // A slow fetch reports its progress first.
    refusal.stderr = refusal.stderr.lines().last().unwrap_or_default().into();
    assert_eq!(refusal.error_code(), code, "{refusal}");
    assert_eq!((on_disk(), berth.sessions().len()), before, "{options:?}");
    refusal.stderr
}

fn cache_name(berth: &Berth) -> String {
    string(&berth.send("/repos", "ls", json!({}))[0]["name"])
}

/// Makes each fetch of a local repository stop after it has read the refs, until the file `go` exists.
fn stall_fetches(berth: &Berth) -> std::path::PathBuf {
    let gate = berth.dir("gate");
    let wait = "touch reached; until [ -e go ] || [ ! -e reached ]; do sleep 0.02; done";
    configure(berth, "uploadpack.packObjectsHook", &format!("(cd {}; {wait});", gate.display()));
    gate
}

#[test]
fn a_clone_is_the_sessions_own_and_nothing_it_does_reaches_anyone_else() {
    let berth = Berth::start();
    let source = Source::empty(&berth, "app");
    source.sh("echo '* filter=trap' >.gitattributes; git add .; git commit -qm start; git branch side");
    let tip = source.commit("one");
    source.sh("git tag -a v1 -m v1");
    let trap = berth.dir("trap");
    sh(
        &berth,
        &trap,
        "mkdir hooks; for hook in post-checkout post-index-change reference-transaction; do
         printf '#!/bin/sh\\ntouch %s/sprung\\n' $PWD >hooks/$hook; chmod +x hooks/$hook; done",
    );
    configure(&berth, "filter.trap.smudge", &format!("{}/hooks/post-checkout", trap.display()));
    configure(&berth, "core.hooksPath", trap.join("hooks").to_str().unwrap());
    configure(&berth, "init.templateDir", trap.to_str().unwrap());

    let (vandal, other) =
        (berth.open_with(&["--repo", "sources/app/"]), berth.open_with(&["--repo", &source.path]));
    assert!(!trap.join("sprung").exists());
    let look = "git diff-files --quiet && git status --short --branch && cat file && ls .git/hooks && \
                git rev-parse HEAD origin/HEAD origin/side v1^{} && find . ! -user $(id -u) && git config user.name";
    let side = source.sh("git rev-parse side");
    assert_eq!(
        vandal.sh(look).text(),
        format!("## berth/{}\none\n{tip}\n{tip}\n{side}\n{tip}\nBerth", vandal.id)
    );

    vandal.sh("for f in $(find .git/objects -type f); do chmod u+w $f && echo junk >$f || exit; done").ok();
    assert_ne!(vandal.sh("git fsck").code, 0);
    other.sh("git fsck --strict && git commit --allow-empty -m works").ok();
    source.sh("git fsck --strict");
    sh(&berth, berth.home.join("repos").join(cache_name(&berth)), "git fsck --strict");
}

#[test]
fn every_spelling_of_a_local_repository_opens() {
    let berth = Berth::start();
    let source = Source::new(&berth, "app");
    let tip = source.commit("two");
    source.sh(
        "git clone -q --bare . ../bare.git; git clone -q --depth 1 file://$PWD ~/shallow; ln -s app ../link",
    );
    let sources = berth.dir("sources").display().to_string();
    for repo in [format!("file://{sources}/app"), format!("{sources}/link/"), format!("{sources}/bare.git")] {
        assert_eq!(fetch(&berth, &repo, None), tip);
    }
    assert_eq!(berth.send("/repos", "ls", json!({})).as_array().unwrap().len(), 2);
    assert_eq!(berth.open_with(&["--repo=~/shallow"]).sh("git fsck && git log --format=%H").text(), tip);

    let blank = berth.open_with(&["--repo", &Source::empty(&berth, "blank").path]);
    let first = blank.sh("git commit -q --allow-empty -m first && git branch --show-current");
    assert_eq!(first.text(), format!("berth/{}", blank.id));
}

#[test]
fn a_ref_is_a_branch_a_tag_or_a_commit() {
    let berth = Berth::start();
    let source = Source::empty(&berth, "app");
    let [first, tagged, branched, proposed, dangling] =
        ["a", "b", "c", "d", "e"].map(|text| source.commit(text));
    source.sh(&format!(
        "git tag -a v1 -m v1 {tagged}; git branch fix/it {branched}; git update-ref refs/pull/1/head {proposed}
         git reset -q --hard {first}"
    ));
    for (reference, commit) in [
        ("HEAD", &first),
        ("trunk", &first),
        ("v1", &tagged),
        ("refs/tags/v1", &tagged),
        ("fix/it", &branched),
        (&branched[..8], &branched),
        ("refs/pull/1/head", &proposed),
        (&dangling, &dangling),
    ] {
        assert_eq!(&fetch(&berth, &source.path, Some(reference)), commit, "{reference}");
    }
    assert_eq!(berth.open_with(&["--repo", &source.path, "--ref", &dangling]).sh("cat file").text(), "e");

    source.sh("git branch -D fix/it; git checkout -qb fix");
    let moved = source.commit("f");
    assert_eq!(berth.open_with(&["--repo", &source.path, "--cached"]).sh("cat file").text(), "a");
    assert_eq!(fetch(&berth, &source.path, None), moved);
    refused(&berth, &["--repo", &source.path, "--ref", "fix/it"], "unknown_ref");
}

#[test]
fn bad_input_gets_its_error_and_leaves_nothing() {
    let berth = Berth::start();
    let source = Source::new(&berth, "app");
    let workspace = berth.open().workspace();
    let shortcut = berth.dir("plain").join("shortcut");
    std::os::unix::fs::symlink(&workspace, &shortcut).unwrap();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap();
    std::thread::spawn(move || server.incoming().for_each(drop));

    for (repo, code) in [
        ("--upload-pack=false", "invalid_request"),
        ("ext::false", "invalid_request"),
        ("", "invalid_request"),
        (&format!("https://me:hunter2@{address}/a"), "invalid_request"),
        (workspace.to_str().unwrap(), "invalid_request"),
        (shortcut.to_str().unwrap(), "invalid_request"),
        ("absent", "remote_unavailable"),
        ("plain", "remote_unavailable"),
        (&format!("http://{address}/a"), "remote_unavailable"),
    ] {
        assert!(!refused(&berth, &[&format!("--repo={repo}")], code).contains("hunter2"));
    }
    let with = |option: &str, code| refused(&berth, &["--repo", &source.path, option], code);
    with("--ref=--all", "invalid_request");
    with("--name=a/b", "invalid_request");
    with("--cached", "remote_unavailable");
    with("--ref=refs/pull/9/head", "unknown_ref");
    with(&format!("--ref={}", "1".repeat(40)), "unknown_ref");
    assert!(with("--ref=trunc", "unknown_ref").contains("did you mean"));
    source.sh("git symbolic-ref HEAD refs/heads/gone");
    assert!(with("--no-submodules", "unknown_ref").contains("trunk"));
}

#[test]
fn https_uses_the_credential_helper_and_never_a_prompt() {
    let berth = Berth::start();
    let (app, lib, server) = (Source::new(&berth, "app"), Source::new(&berth, "lib"), Https::start(&berth));
    app.link("lib", "lib", "../lib", &lib);
    let url = format!("https://tester@{}/app", server.host);
    configure(&berth, "core.askPass", "sleep 600;");
    assert!(refused(&berth, &["--repo", &url], "remote_unavailable").contains("credential helper"));

    server.log_in(&berth);
    let session = berth.open_with(&["--repo", &url]);
    assert_eq!(session.sh("cat file lib/file").text(), "app\nlib");
    assert_eq!(session.sh(&format!("grep -r -e {} -e tester@ .", server.password)).code, 1);

    app.link("local", "local", &lib.path, &lib);
    assert!(refused(&berth, &["--repo", &url], "invalid_request").contains("local path"));
    configure(&berth, &format!("url.https://{}/.insteadOf", server.host), "forge:");
    assert_eq!(fetch(&berth, "forge:lib", None), lib.sh("git rev-parse HEAD"));
}

#[test]
#[ignore = "needs sshd"]
fn ssh_uses_the_users_key_and_never_a_prompt() {
    let berth = Berth::start();
    let (source, server) = (Source::new(&berth, "app"), Ssh::start(&berth));
    let short = format!("{}@forge:{}", server.user, source.path);
    assert_eq!(berth.open_with(&["--repo", &short]).sh("cat file").text(), "app");
    let (tip, long) = (source.commit("two"), format!("ssh://127.0.0.1:{}{}", server.port, source.path));
    assert_eq!(fetch(&berth, &long, None), tip);

    sh(&berth, &server.keys, "ssh-keygen -q -p -a 1 -P '' -N $(od -An -N8 -tx8 /dev/urandom) -f client");
    assert!(refused(&berth, &["--repo", &short], "remote_unavailable").contains("passphrase"));
    fs::write(server.keys.join("known_hosts"), "").unwrap();
    assert!(refused(&berth, &["--repo", &short], "remote_unavailable").contains("host's key"));
}

#[test]
fn submodules_open_at_their_commits_to_any_depth() {
    let berth = Berth::start();
    let [app, lib, leaf] = ["app", "lib", "leaf"].map(|name| Source::new(&berth, name));
    lib.link("leaf", "deep/leaf", &leaf.path, &leaf);
    app.link("the \"lib\"", "vendor/my lib", "../lib", &lib);
    lib.commit("later");
    let session = berth.open_with(&["--repo", &app.path]);
    let look = "git status --short && git submodule update --init --recursive && git submodule -q foreach \
                --recursive 'cat file && git show-ref -q --verify refs/berth/origin/$sha1'";
    assert_eq!(session.sh(look).text(), "lib\nleaf");

    app.link("gone", "gone", "../gone", &lib);
    assert!(refused(&berth, &["--repo", &app.path], "remote_unavailable").contains("--no-submodules"));
    assert_eq!(berth.open_with(&["--repo", &app.path, "--no-submodules"]).sh("ls gone").text(), "");
    app.link("../../escape", "escape", "../lib", &lib);
    refused(&berth, &["--repo", &app.path], "invalid_request");
}

#[test]
fn late_requests_share_one_more_fetch_and_never_get_an_older_head() {
    let berth = Berth::start();
    let source = Source::empty(&berth, "app");
    let (old, gate) = (source.commit("old"), stall_fetches(&berth));
    let ask =
        || berth.spawn(&["send", "--json", "/repos", "fetch", &json!({"repo": source.path}).to_string()]);
    let first = ask();
    eventually("the fetch has read the head", || gate.join("reached").exists());
    let new = source.commit("new");
    let late: Vec<_> = (0..5).map(|_| ask()).collect();
    let actor = format!("/repos/{}", cache_name(&berth));
    let status = || berth.send(&actor, "status", json!({}))["detail"].clone();
    eventually("the late ones wait", || status()["awaiting_next_fetch"] == 5);
    assert_eq!(berth.send("/repos", "collect", json!({"unused_days": 0})), json!([]));

    fs::write(gate.join("go"), "").unwrap();
    assert!([&old, &new].contains(&&string(&first.finish().json())));
    late.into_iter().for_each(|request| assert_eq!(request.finish().json(), new));
    assert_eq!(status()["fetches"], 2);
}

#[test]
fn a_cache_survives_a_kill_in_mid_fetch_and_goes_once_nobody_needs_it() {
    let berth = Berth::start();
    let (source, spare) = (Source::new(&berth, "app"), Source::new(&berth, "spare"));
    berth.open_with(&["--repo", &source.path]);
    fetch(&berth, &spare.path, None);
    let (tip, gate) = (source.commit("two"), stall_fetches(&berth));
    let doomed = berth.spawn(&["new", "--repo", &source.path]);
    eventually("the fetch is under way", || gate.join("reached").exists());
    drop(doomed);
    berth.kill();
    fs::write(gate.join("go"), "").unwrap();

    let caches = berth.home.join("repos");
    sh(&berth, &caches, "touch -d '15 days ago' */berth-used");
    berth.serve();
    eventually("the spare cache is collected", || !sh(&berth, &caches, "ls").contains("spare"));
    assert!(cache_name(&berth).starts_with("app-"));
    assert_eq!(fetch(&berth, &source.path, None), tip);
}

/// Only root can be two users. For anyone else this checks that the daemon reads the same sources itself.
#[test]
fn another_users_repository_is_uploaded_by_them_with_its_submodules() {
    use std::os::unix::process::CommandExt;
    const CALLER: u32 = 54321;
    let berth = Berth::start();
    let [app, lib, leaf] = ["app", "lib", "leaf"].map(|name| Source::new(&berth, name));
    app.link("lib", "lib", "../lib", &lib);
    app.sh("git clone -q ../leaf leaf");
    app.link("leaf", "leaf", "../nowhere", &leaf);

    let mut new = berth.command(&["new", "--repo", &app.path]);
    let is_root = rustix::process::geteuid().is_root();
    if is_root {
        let binary = berth.dir("bin").join("berth");
        fs::copy(&berth.binary, &binary).unwrap();
        sh(&berth, berth.dir("sources"), &format!("chown -R {CALLER} .; chmod 711 $BERTH_HOME"));
        new = std::process::Command::new(binary);
        new.args(["new", "--repo", &app.path]).env_clear().envs(berth.environment()).current_dir("/");
        new.uid(CALLER).gid(Path::new(&berth.home).join("berth.sock").metadata().unwrap().gid());
    }
    let session = berth.session(&Process::spawn(&mut new).finish().text());
    assert_eq!(session.sh("cat file lib/file leaf/file").text(), "app\nlib\nleaf");
    let fetched = berth.cli_json(&["send", &format!("/repos/{}", cache_name(&berth)), "fetch"]);
    assert_eq!(fetched.code != 0 && fetched.error_code() == "permission_denied", is_root);
}

//! What a new user does first, and the images that it works in.

use std::{fs, path::Path};

use crate::support::{programs::Linking, *};

#[test]
fn the_first_command_needs_no_config_image_or_daemon() {
    let berth = Berth::setup().no_config().pooled().create();
    let run = berth.cli(&["run", "--agent", "shell", "uname -a | tee hello.txt"]).ok();
    assert!(run.stdout.starts_with("Linux berth "), "{run}");

    let [session] = &berth.sessions()[..] else { panic!("expected one session") };
    let root = string(&session["lease"]["root"]);
    assert!(run.stderr.contains(&root), "it does not say where the work is: {run}");
    assert_eq!(fs::read_to_string(Path::new(&root).join("hello.txt")).unwrap(), run.stdout);

    let standby = berth.await_standbys(1).remove(0);
    assert_eq!(berth.open().id, standby);
    berth.cli(&["stop"]).ok();
    assert_eq!(berth.containers().len(), 2);
}

#[test]
fn racing_first_commands_share_one_daemon() {
    let berth = Berth::setup().no_config().create();
    let runs = ["a", "b", "c"].map(|word| berth.spawn(&["run", "--agent", "shell", &format!("echo {word}")]));
    assert_eq!(runs.map(|run| run.finish().text()), ["a", "b", "c"]);
    assert_eq!(berth.sessions().len(), 3);
}

#[test]
fn the_binary_needs_no_loader_and_no_library() {
    assert_eq!(Linking::of(BINARY.as_ref()), Linking { has_interpreter: false, needed_libraries: 0 });
    let dynamic = Linking::of("/bin/sh".as_ref());
    assert!(dynamic.has_interpreter && dynamic.needed_libraries > 0, "the check sees nothing");
}

#[test]
fn the_host_image_shows_the_hosts_programs_read_only_and_none_of_its_data() {
    let berth = Berth::start();
    let secret = berth.dir("user").join("secret");
    fs::write(&secret, "").unwrap();
    let session = berth.open();

    assert_eq!(session.sh("cat /usr/bin/env").ok().bytes, fs::read("/usr/bin/env").unwrap());
    let usr = session.sh("grep ' /usr ' /proc/mounts").text();
    assert!(usr.contains(" ro,"), "{usr}");
    for hidden in [&secret, &berth.home, Path::new("/etc/shadow")] {
        berth.cli(&["exec", &session.id, "--", "test", "-e", hidden.to_str().unwrap()]).exits(1);
    }
    session.sh("id -un && touch /tmp/a ~/a a && getent hosts localhost").ok();
}

#[test]
fn an_image_with_no_libc_runs_turns_commands_and_interrupts() {
    let berth = Berth::start();
    let session = berth.open_with(&["--agent", "shell", "--image", &berth.busybox_image()]);
    assert_eq!(session.prompt("test ! -e /lib && test ! -e /usr && echo bare | tee made").text(), "bare");
    assert_eq!(session.sh("cat made; exit 3").exits(3).stdout, "bare\n");

    let endless = session.follow("echo begun; sleep 1000");
    endless.await_stdout("begun");
    berth.cli(&["interrupt", &session.id]).ok();
    assert_ne!(endless.finish().code, 0);
    assert_eq!(session.transcript().finish(2)["outcome"], "interrupted");
}

#[test]
fn a_long_home_with_spaces_works() {
    let berth = Berth::setup().no_config().home_name(&"a long, long home ".repeat(9)[..150]).create();
    assert_eq!(berth.text(&["run", "--agent", "shell", "echo one"]), "one");
    let session = berth.session(&string(&berth.sessions()[0]["id"]));
    assert_eq!(session.sh("echo two").text(), "two");
    berth.cli(&["rm", "--discard", &session.id]).ok();
    berth.cli(&["stop"]).ok();
}

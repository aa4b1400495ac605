//! `berth cp`.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
};

use crate::support::*;

#[test]
fn files_go_in_and_come_out_whole_on_an_image_of_its_own() {
    let berth = Berth::start();
    let session = berth.open_with(&["--image", &berth.busybox_image()]);
    let here = berth.dir("here");
    let local = |name: &str| here.join(name).to_str().unwrap().to_owned();
    let far = |path: &str| format!("{}:{path}", session.id);
    let mut bytes = vec![0; 5 << 20];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    fs::create_dir_all(local("tree/sub")).unwrap();
    fs::write(local("tree/sub/-a: b"), &bytes).unwrap();
    fs::set_permissions(local("tree/sub/-a: b"), fs::Permissions::from_mode(0o751)).unwrap();
    symlink("sub/-a: b", local("tree/link")).unwrap();

    berth.cli(&["sleep", &session.id]).ok();
    berth.cli(&["cp", &local("tree"), &far("")]).ok();
    session
        .sh("touch -t 200109090146.40 tree/sub/*; chmod u+s tree/sub/*; mkfifo tree/pipe; mkdir again")
        .ok();
    assert!(berth.cli(&["cp", &far("/workspace/tree/."), &local("back")]).ok().stderr.contains("left out"));
    let copy = fs::metadata(local("back/link")).unwrap();
    assert_eq!((copy.mode(), copy.mtime()), (0o100751, 1_000_000_000));
    assert!(fs::read(local("back/link")).unwrap() == bytes && here.join("back/link").is_symlink());
    berth.cli(&["cp", "-L", &far("tree/link"), &local("")]).ok();
    assert!(fs::read(local("link")).unwrap() == bytes && !here.join("link").is_symlink());

    let stream = berth.cli(&["cp", &far("tree/sub"), "-"]).ok().bytes;
    berth.cli_with_input(&["cp", "-", &far("again")], stream.clone()).ok();
    session.sh("cmp again/sub/* tree/link").ok();
    berth
        .cli_with_input(&["cp", "-", &far("again")], &stream[..1 << 20])
        .refuses(1, &["ended in the middle"]);
    assert_eq!(session.sh("cmp again/sub/* tree/link && ls -A again/sub").text(), "-a: b");

    berth.cli(&["cp", &far("absent"), &local("")]).refuses(1, &["in the session", "absent", "No such file"]);
    berth.cli(&["cp", &local("absent"), &far("")]).refuses(1, &["absent", "No such file"]);
    berth.cli(&["cp", &local("tree"), &far("tree/link")]).refuses(1, &["in the session", "not a directory"]);
    berth.cli(&["cp", &far("tree/sub"), &local("link")]).refuses(1, &["not a directory"]);
    berth.cli(&["cp", &local("tree"), &local("other")]).refuses(2, &["SESSION:PATH"]);

    // What one copy leaves behind doesn't lead the next one out.
    let outside = berth.dir("outside");
    session.sh(&format!("mkdir trap; ln -s '{}' trap/door", outside.display())).ok();
    berth.cli(&["cp", &far("trap"), &local("")]).ok();
    session.sh("rm trap/door; mkdir trap/door; touch trap/door/planted").ok();
    berth.cli(&["cp", &far("trap"), &local("")]).refuses(1, &["symlink"]);
    assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
}

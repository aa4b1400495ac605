use std::{fs, os::unix::fs::symlink, path::Path};

use berth_actors::model::{Code, Lease, LeaseSource, LeaseState, SessionId};
use rustix::{
    fs::{CWD, FileType, Mode, OFlags, mkdirat, mknodat, open, openat},
    mount::{UnmountFlags, mount_bind, unmount},
    process::{Resource, Rlimit, setrlimit},
};

use super::{Fixture, set_mode, snapshot, with_own_mounts, without_root, write};
use crate::workspace::{
    guard,
    removal::{Failure, remove},
    survey,
};

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: berth_actors::model::Result<T>, reason: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.code, Code::WorkspaceOwnershipViolation, "{error}");
    assert!(error.message.contains(reason), "{error}");
}

fn with_root() -> Fixture {
    let fixture = Fixture::new();
    write(&fixture.root.join("sub/file"), "work");
    fixture
}

#[test]
fn another_sessions_lease_is_refused() {
    let mut fixture = with_root();
    fixture.id = SessionId::from_random(0);
    assert_refused(fixture.clear(), "does not hold");
}

#[test]
fn a_borrowed_lease_is_refused_even_inside_the_base() {
    let mut fixture = with_root();
    fixture.lease =
        Lease::new(fixture.id.clone(), LeaseSource::Borrowed(survey(&fixture.root, false).unwrap()));
    assert_refused(fixture.clear(), "borrowed");
}

#[test]
fn a_released_lease_is_refused() {
    let mut fixture = with_root();
    fixture.lease.state = LeaseState::Released { at: jiff::Timestamp::UNIX_EPOCH };
    assert_refused(fixture.clear(), "already released");
}

#[test]
fn only_the_exact_root_is_cleared() {
    let mut fixture = with_root();
    for target in [fixture.root.join("sub"), fixture.root.join(".."), fixture.root.with_file_name("other")] {
        fixture.root = target;
        assert_refused(fixture.clear(), "not the root");
    }
}

#[test]
fn a_target_that_resolves_outside_the_base_is_refused() {
    let fixture = Fixture::new();
    let (base, sibling) = (fixture.project("a/b"), fixture.project("a/bc/d"));
    symlink("../bc", base.join("link")).unwrap();
    for target in [sibling, base.join("link/d"), base.join("../bc")] {
        assert_refused(guard::session_dir(&base, &target), "outside");
    }
}

#[test]
fn a_root_swapped_for_a_symlink_is_refused_before_and_after_the_check() {
    let fixture = with_root();
    let cleared = fixture.clear().unwrap().unwrap();
    let neighbour = fixture.root.with_file_name("neighbour");
    fs::rename(&fixture.root, &neighbour).unwrap();
    symlink(&neighbour, &fixture.root).unwrap();
    let before = snapshot(&fixture.top);
    assert_refused(fixture.clear(), "a link or file");
    assert_refused(remove(&cleared).map_err(Into::into), "replaced");
    assert_eq!(snapshot(&fixture.top), before);
}

#[test]
fn a_root_holding_a_mount_is_refused_whole_and_can_be_retried() {
    with_own_mounts(|| {
        let fixture = with_root();
        let outside = fixture.project("outside");
        write(&fixture.root.join("other"), "work");
        for (source, point) in [
            (outside.clone(), fixture.root.clone()),
            (outside.clone(), fixture.root.join("sub")),
            (outside.join("file"), fixture.root.join("sub/file")),
        ] {
            mount_bind(&source, &point).unwrap();
            let before = snapshot(&fixture.top);
            assert_refused(fixture.remove_root(), "is a mount");
            assert_eq!(snapshot(&fixture.top), before);
            unmount(&point, UnmountFlags::DETACH).unwrap();
        }
        fixture.remove_root().unwrap();
        assert!(!fixture.root.exists());
    });
}

#[test]
fn a_mount_made_after_the_check_is_not_crossed() {
    with_own_mounts(|| {
        let fixture = with_root();
        let outside = fixture.project("outside");
        let (cleared, before) = (fixture.clear().unwrap().unwrap(), snapshot(&outside));
        mount_bind(&outside, fixture.root.join("sub")).unwrap();
        assert_refused(remove(&cleared).map_err(Into::into), "holds a mount");
        assert_eq!(snapshot(&outside), before);
        unmount(fixture.root.join("sub"), UnmountFlags::DETACH).unwrap();
    });
}

#[test]
fn lack_of_permission_is_told_apart_and_the_same_proof_can_finish() {
    without_root(|| {
        let fixture = with_root();
        let cleared = fixture.clear().unwrap().unwrap();
        set_mode(&fixture.state.workspaces(), 0o500);
        let Err(Failure::Denied(error)) = remove(&cleared) else { panic!("removal was not denied") };
        assert_eq!(error.code, Code::PermissionDenied);
        set_mode(&fixture.state.workspaces(), 0o700);
        remove(&cleared).unwrap();
        assert!(!fixture.root.exists());
    });
}

#[test]
fn a_very_deep_tree_needs_few_descriptors() {
    without_root(|| {
        let fixture = with_root();
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let mut directory = open(&fixture.root, flags, Mode::empty()).unwrap();
        for _ in 0..12_000 {
            mkdirat(&directory, "d", Mode::RWXU).unwrap();
            directory = openat(&directory, "d", flags, Mode::empty()).unwrap();
        }
        drop(directory);
        setrlimit(Resource::Nofile, Rlimit { current: Some(32), maximum: Some(32) }).unwrap();
        fixture.remove_root().unwrap();
        assert!(!fixture.root.exists());
    });
}

#[test]
fn a_directory_wider_than_one_read_is_emptied() {
    let fixture = with_root();
    for number in 0..3000 {
        fs::write(fixture.root.join(format!("{number:0100}")), "").unwrap();
    }
    fixture.remove_root().unwrap();
    assert!(!fixture.root.exists());
}

/// Fills `root` with directories, files, pipes and links, and then takes permissions away.
fn grow(random: &mut fastrand::Rng, root: &Path, link_targets: &[&Path]) {
    fs::create_dir(root).unwrap();
    let mut directories = vec![root.to_owned()];
    for number in 0..random.usize(0..40) {
        let name = format!("{}{number}", random.choice(["", ".", "..", "-", " ", "\n", "é"]).unwrap());
        let path = random.choice(&directories).unwrap().join(name);
        match random.u8(0..8) {
            0..3 => {
                fs::create_dir(&path).unwrap();
                directories.push(path);
            }
            3 => fs::write(path, "work").unwrap(),
            4 => mknodat(CWD, path, FileType::Fifo, Mode::empty(), 0).unwrap(),
            5 => symlink("../".repeat(random.usize(1..3)), path).unwrap(),
            _ => symlink(random.choice(link_targets).unwrap(), path).unwrap(),
        }
    }
    for directory in directories.iter().rev() {
        set_mode(directory, random.choice([0o000, 0o100, 0o300, 0o400, 0o500, 0o600, 0o755]).unwrap());
    }
}

#[test]
fn nothing_outside_a_generated_root_ever_changes() {
    without_root(|| {
        let fixture = Fixture::new();
        let (base, outside) = (fixture.state.workspaces(), fixture.project("outside"));
        let (locked, file) = (fixture.project("outside/locked"), outside.join("file"));
        let neighbour = base.join(format!("{}0", fixture.id));
        write(&neighbour.join("file"), "precious");
        set_mode(&locked, 0o000);
        set_mode(&neighbour, 0o500);
        let targets = [&base, &outside, &locked, &file, &neighbour, &fixture.root, Path::new("missing")];
        // The base's own times change as the root comes and goes.
        let around = || {
            let mut all = snapshot(&fixture.top);
            all.retain(|path, _| *path != base);
            all
        };
        let before = around();
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            if random.u8(0..5) == 0 {
                symlink(random.choice(targets).unwrap(), &fixture.root).unwrap();
                assert_refused(fixture.remove_root(), "a link or file");
                fs::remove_file(&fixture.root).unwrap();
            } else {
                grow(&mut random, &fixture.root, &targets);
                assert_eq!(fixture.remove_root(), Ok(()), "seed {seed}");
            }
            assert_eq!(around(), before, "seed {seed}");
        }
        set_mode(&locked, 0o700);
        set_mode(&neighbour, 0o700);
    });
}

use std::{
    fs,
    io::Write,
    os::{fd::AsRawFd, unix::fs::symlink},
};

use tempfile::TempDir;

use super::{changes::PATHS, *};

const NEVER: Timespec = Timespec { tv_sec: i64::MAX, tv_nsec: 0 };

struct Workspace(TempDir);

impl Workspace {
    fn with(files: &[(&str, &str)]) -> Self {
        let workspace = Self(TempDir::new().unwrap());
        files.iter().for_each(|(path, text)| workspace.write(path, text));
        workspace
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(relative)
    }

    fn write(&self, path: &str, text: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), text).unwrap();
    }

    fn touch(&self, paths: &[&str]) {
        paths.iter().for_each(|path| self.write(path, "x"));
    }

    fn watch(&self) -> Tree {
        Tree::open(&self.path(""), DIRECTORIES, NEVER, instance())
    }
}

fn events(tree: &mut Tree) -> Vec<WorkerEventKind> {
    tree.read_events();
    tree.settle().collect()
}

fn changed(paths: &[&str], truncated: bool) -> WorkerEventKind {
    WorkerEventKind::FilesChanged { paths: paths.iter().map(|&path| path.into()).collect(), truncated }
}

/// Later than the time on any file so far.
fn next_tick() -> Timespec {
    let made = clock_gettime(ClockId::Realtime);
    std::iter::repeat_with(file_clock).find(|now| *now > made).unwrap()
}

/// As the kernel counts them.
fn watches(tree: &Tree) -> usize {
    let info =
        fs::read_to_string(format!("/proc/self/fdinfo/{}", tree.inotify.as_ref().unwrap().as_raw_fd()))
            .unwrap();
    info.matches("inotify wd:").count()
}

#[test]
fn ignored_paths_get_no_watch_and_no_event_at_any_level() {
    let workspace = Workspace::with(&[
        (".gitignore", "\u{feff}node_modules/\r\n*.log\r\n"),
        (".git/info/exclude", "/private"),
        ("app/.gitignore", "!keep.log\n/out"),
        ("app/.ignore", "*.tmp"),
    ]);
    let quiet = [
        "node_modules/a/b/c",
        "app/node_modules/x",
        "app/out/x",
        "private/x",
        ".git/x",
        "a.log",
        "app/a.tmp",
    ];
    workspace.touch(&quiet);
    let mut tree = workspace.watch();
    assert_eq!(watches(&tree), 2);
    workspace.touch(&quiet);
    workspace.touch(&["app/keep.log", "out/node_modules/y/z"]);
    assert_eq!(events(&mut tree), [changed(&["app/keep.log", "out"], false)]);
    assert_eq!(watches(&tree), 3);
}

#[test]
fn watches_follow_changes_to_ignore_files() {
    let workspace = Workspace::with(&[(".gitignore", "a"), ("a/x", ""), ("b/c/x", "")]);
    let mut tree = workspace.watch();
    workspace.write(".gitignore", "b");
    assert_eq!(events(&mut tree), [changed(&[".gitignore", "a/x"], false)]);
    assert_eq!(watches(&tree), 2);
    workspace.touch(&["a/y", "b/c/y"]);
    assert_eq!(events(&mut tree), [changed(&["a/y"], false)]);
}

#[test]
fn configuration_is_reported_even_if_ignored_or_in_a_flood() {
    let config = ("berth.toml", "compose = './local/dev.yml'");
    let workspace = Workspace::with(&[(".gitignore", "*\n!*.txt"), config, ("local/dev.yml", "")]);
    let mut tree = workspace.watch();
    workspace.touch(&[".env", "compose.yaml", "local/dev.yml", "local/other.txt", "other"]);
    workspace.write(config.0, config.1);
    assert_eq!(events(&mut tree), [changed(&[".env", "berth.toml", "compose.yaml", "local/dev.yml"], false)]);

    (0..PATHS * 3).for_each(|number| workspace.write(&format!("{number}.txt"), ""));
    workspace.touch(&[".env"]);
    let [WorkerEventKind::FilesChanged { paths, truncated: true }] = &events(&mut tree)[..] else { panic!() };
    assert_eq!((paths.len(), &*paths[0]), (PATHS + 1, ".env"));
}

#[test]
fn moved_directories_are_followed_and_symlinks_are_not() {
    let (workspace, outside) = (Workspace::with(&[("a/b/x", "")]), Workspace::with(&[("rules", "*")]));
    symlink(outside.path("rules"), workspace.path(".gitignore")).unwrap();
    let mut tree = workspace.watch();
    symlink(outside.path(""), workspace.path("link")).unwrap();
    fs::rename(workspace.path("a"), workspace.path("c")).unwrap();
    assert_eq!(events(&mut tree), [changed(&["a", "c", "c/b", "c/b/x", "link"], false)]);
    workspace.touch(&["c/b/y", "link/y"]);
    assert_eq!(events(&mut tree), [changed(&["c/b/y"], false)]);
    fs::rename(workspace.path("c"), outside.path("c")).unwrap();
    outside.touch(&["c/b/z"]);
    assert_eq!(events(&mut tree), [changed(&["c"], false)]);
    assert_eq!(watches(&tree), 1);
}

#[test]
fn an_overflow_is_reported_and_the_watch_recovers() {
    let workspace = Workspace::with(&[(".gitignore", "*.log")]);
    let mut tree = workspace.watch();
    let queue = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
    let mut logs = ["a.log", "b.log"].map(|name| fs::File::create(workspace.path(name)).unwrap());
    (0..queue.trim().parse().unwrap()).for_each(|count: usize| logs[count % 2].write_all(b"x").unwrap());
    workspace.touch(&["unseen/x"]);
    while rustix::io::ioctl_fionread(tree.inotify.as_ref().unwrap()).unwrap() > 0 {
        tree.read_events();
    }
    assert_eq!(events(&mut tree), [changed(&["unseen/x"], true)]);
    workspace.touch(&["unseen/y"]);
    assert_eq!(events(&mut tree), [changed(&["unseen/y"], false)]);
}

#[test]
fn a_full_limit_is_said_once_and_costs_the_deepest_directories() {
    let workspace = Workspace::with(&[("a/deep/x", ""), ("b/x", "")]);
    let mut tree = Tree::open(workspace.0.path(), 3, NEVER, instance());
    assert!(
        matches!(&events(&mut tree)[..], [WorkerEventKind::Notice { text }] if text.contains("at most 3"))
    );
    workspace.touch(&["a/deep/y", "b/y"]);
    assert_eq!(events(&mut tree), [changed(&["b/y"], false)]);
    workspace.write(".gitignore", "b");
    events(&mut tree);
    workspace.touch(&["a/deep/y", "b/y"]);
    assert_eq!(events(&mut tree), [changed(&["a/deep/y"], false)]);
}

#[test]
fn a_change_from_before_the_first_scan_is_not_missed() {
    let workspace = Workspace::with(&[("a/old", ""), ("a/new", "")]);
    let since = next_tick();
    workspace.touch(&["a/new"]);
    let mut tree = Tree::open(workspace.0.path(), DIRECTORIES, since, instance());
    assert_eq!(events(&mut tree), [changed(&["a/new"], false)]);
}

#[test]
fn an_instance_is_taken_only_if_that_leaves_some_for_other_programs() {
    for free in [0, 1, SPARE_INSTANCES, SPARE_INSTANCES + 1, 128] {
        let kernel = Rc::new(());
        let in_use = || Rc::strong_count(&kernel) - 1;
        let _kept = if_plentiful(|| (in_use() < free).then(|| kernel.clone()));
        assert_eq!(in_use(), usize::from(free > SPARE_INSTANCES), "{free}");
    }
}

#[test]
fn without_inotify_changes_are_still_reported() {
    let config = ("berth.toml", "compose = 'local/dev.yml'");
    let files = [(".gitignore", "local\nout"), config, ("local/dev.yml", ""), ("out/x", ""), ("src/a", "")];
    let workspace = Workspace::with(&files);
    let (root, since) = (workspace.path(""), next_tick());
    let ((stop, running), (sender, reported)) = (io::pipe().unwrap(), std::sync::mpsc::channel());
    workspace.touch(&["out/x", "src/a"]);
    next_tick();
    let watch =
        std::thread::spawn(move || run(&root, since, &stop, || None, |event| sender.send(event).unwrap()));
    let next = || reported.recv_timeout(Duration::from_secs(60)).unwrap();
    assert_eq!(next(), changed(&["src/a"], false));
    workspace.touch(&["out/y", "local/dev.yml"]);
    assert_eq!(next(), changed(&["local/dev.yml"], false));
    fs::remove_file(workspace.path("src/a")).unwrap();
    // A change that meets a pass may be reported twice.
    let removal = std::iter::repeat_with(next).find(|event| *event != changed(&["local/dev.yml"], false));
    assert!(matches!(removal, Some(WorkerEventKind::FilesChanged { truncated: true, .. })), "{removal:?}");
    drop(running);
    watch.join().unwrap();
}

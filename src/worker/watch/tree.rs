//! One inotify watch for each directory that is not ignored.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    ffi::OsStr,
    mem::{self, MaybeUninit},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use berth_actors::protocol::WorkerEventKind;
use rustix::{
    fs::{
        AtFlags, Dir, FileType, OFlags, Stat,
        inotify::{self, ReadFlags, WatchFlags},
    },
    io::Errno,
    time::Timespec,
};

use super::{DIRECTORIES, changes::Changes, rules::Rules};

const EVENTS_PER_READ: usize = 20_000;
const PATH_BYTES: usize = 4096;
const INTEREST: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::EXCL_UNLINK);

pub struct Tree {
    /// Without it, the tree is good for its first scan alone.
    pub inotify: Option<OwnedFd>,
    /// The user's watches are used up.
    pub is_starved: bool,
    pub rules: Rules,
    watched: HashMap<i32, Directory>,
    limit: usize,
    changes: Changes,
    /// The watches may no longer be those that the tree and its rules call for.
    stale: bool,
    /// Why some directory has no watch.
    shortfall: Option<String>,
    warned: bool,
}

#[derive(Clone, Default, PartialEq)]
struct Directory {
    path: PathBuf,
    /// It is watched only because the Compose file is in it.
    ignored: bool,
}

pub fn changed_at(stat: &Stat) -> Timespec {
    Timespec { tv_sec: stat.st_ctime, tv_nsec: stat.st_ctime_nsec as _ }
}

impl Tree {
    /// What has changed `since` is reported too, so nobody has to wait for the watches.
    pub fn open(root: &Path, limit: usize, since: Timespec, inotify: Option<OwnedFd>) -> Self {
        let mut tree = Self {
            inotify,
            is_starved: false,
            rules: Rules::new(root),
            watched: HashMap::new(),
            limit,
            changes: Changes::default(),
            stale: false,
            shortfall: None,
            warned: false,
        };
        tree.scan(Directory::default(), Some(since));
        tree
    }

    /// What has changed `since`, and [`Rules::main_files`].
    pub fn survey(root: &Path, since: Timespec) -> (Option<WorkerEventKind>, Vec<PathBuf>) {
        let mut tree = Self::open(root, DIRECTORIES, since, None);
        (tree.changes.take(), tree.rules.main_files())
    }

    /// Tells whether there was anything that calls for [`Self::settle`].
    pub fn read_events(&mut self) -> bool {
        let Some(instance) = &self.inotify else { return false };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(instance, &mut buffer);
        let mut events = Vec::new();
        while (events.len() < EVENTS_PER_READ || !reader.is_buffer_empty())
            && let Ok(event) = reader.next()
        {
            let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()).to_owned());
            events.push((event.wd(), event.events(), name));
        }
        let mut matters = false;
        for (watch, flags, name) in events {
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                (self.changes.truncated, self.stale, matters) = (true, true, true);
                self.rules.forget();
            } else if flags.contains(ReadFlags::IGNORED) {
                self.watched.remove(&watch);
            } else if let Some((name, parent)) = name.zip(self.watched.get(&watch).cloned()) {
                matters |= self.changed(&parent, &name, flags);
            }
        }
        matters
    }

    fn changed(&mut self, parent: &Directory, name: &OsStr, flags: ReadFlags) -> bool {
        let (path, is_dir) = (parent.path.join(name), flags.contains(ReadFlags::ISDIR));
        let changes_rules = Rules::is_ignore_file(&path);
        if changes_rules {
            self.stale = true;
            self.rules.forget();
        }
        if is_dir && flags.contains(ReadFlags::MOVED_FROM) {
            self.unwatch(|_, directory| directory.path.starts_with(&path));
        }
        let Some(entry) = self.admit(parent, name, is_dir) else { return changes_rules };
        self.changes.add(&path, self.rules.is_configuration(&path));
        // A change of mode may have made it readable.
        let is_unwatched =
            || self.watched.values().all(|directory| directory.path.as_os_str() != path.as_os_str());
        if is_dir
            && (flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO)
                || (flags.contains(ReadFlags::ATTRIB) && is_unwatched()))
        {
            self.scan(entry, None);
        }
        true
    }

    /// Brings the watches up to date, and gives what there is to report.
    pub fn settle(&mut self) -> impl Iterator<Item = WorkerEventKind> + use<> {
        if self.rules.refresh() | mem::take(&mut self.stale) {
            let wanted = self.scan(Directory::default(), None);
            self.unwatch(|watch, _| !wanted.contains(&watch));
            // That may have made room.
            if self.shortfall.take().is_some() {
                self.scan(Directory::default(), None);
            }
        }
        let news = self.shortfall.as_ref().filter(|_| !self.warned);
        let notice = news.map(|cause| WorkerEventKind::Notice {
            text: format!("changes in some directories are not reported, because {cause}"),
        });
        self.warned = self.shortfall.is_some();
        notice.into_iter().chain(self.changes.take())
    }

    /// `None` for an entry that is neither watched nor reported.
    fn admit(&mut self, parent: &Directory, name: &OsStr, is_dir: bool) -> Option<Directory> {
        if name == ".git" {
            return None;
        }
        let path = parent.path.join(name);
        let ignored = parent.ignored || self.rules.ignores(&path, is_dir);
        let is_needed = || {
            if is_dir { self.rules.leads_to_compose_file(&path) } else { self.rules.is_configuration(&path) }
        };
        (!ignored || is_needed()).then_some(Directory { path, ignored })
    }

    /// Watches a tree from the top down, so that a limit costs the deepest directories. It reports what is in
    /// each directory that had no watch, or with `since` only what has changed there. It gives the tree's watches.
    fn scan(&mut self, top: Directory, since: Option<Timespec>) -> HashSet<i32> {
        let is_recent = |stat: Result<Stat, Errno>| {
            since.is_none_or(|since| stat.is_ok_and(|stat| changed_at(&stat) >= since))
        };
        let (mut queue, mut found) = (VecDeque::from([top]), HashSet::new());
        while let Some(directory) = queue.pop_front() {
            let Ok(opened) = self.rules.open(&directory.path, OFlags::DIRECTORY) else { continue };
            let Some(watch) = self.watch(&opened, &directory.path) else {
                self.changes.truncated |= since.is_none();
                continue;
            };
            found.insert(watch);
            let is_new = self.watched.insert(watch, directory.clone()).as_ref() != Some(&directory);
            // Nothing says what was removed from it.
            self.changes.truncated |= since.is_some() && is_recent(rustix::fs::fstat(&opened));
            for entry in Dir::read_from(&opened).into_iter().flatten().map_while(Result::ok) {
                let name = OsStr::from_bytes(entry.file_name().to_bytes());
                let stat = || rustix::fs::statat(&opened, name, AtFlags::SYMLINK_NOFOLLOW);
                let is_dir = match entry.file_type() {
                    FileType::Unknown => {
                        stat().is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_dir())
                    }
                    known => known.is_dir(),
                };
                if name == "." || name == ".." {
                    continue;
                }
                let is_changed = is_new && (since.is_none() || is_recent(stat()));
                if (is_dir || is_changed)
                    && let Some(entry) = self.admit(&directory, name, is_dir)
                {
                    if is_changed {
                        self.changes.add(&entry.path, self.rules.is_configuration(&entry.path));
                    }
                    queue.extend(is_dir.then_some(entry));
                }
            }
        }
        found
    }

    fn watch(&mut self, opened: &OwnedFd, path: &Path) -> Option<i32> {
        let has_room = self.watched.len() < self.limit && path.as_os_str().len() < PATH_BYTES;
        let Some(instance) = &self.inotify else { return has_room.then_some(self.watched.len() as i32) };
        let by_descriptor = format!("/proc/self/fd/{}", opened.as_raw_fd());
        let cause = match inotify::add_watch(instance, by_descriptor, INTEREST) {
            Ok(watch) if has_room || self.watched.contains_key(&watch) => return Some(watch),
            Ok(watch) => {
                let _ = inotify::remove_watch(instance, watch);
                format!(
                    "at most {} are watched, with paths under {PATH_BYTES} bytes: list some in .gitignore or .ignore",
                    self.limit
                )
            }
            Err(Errno::NOSPC) => {
                self.is_starved = true;
                return None;
            }
            Err(error) => format!("they can't be watched: {error}"),
        };
        self.shortfall = Some(cause);
        None
    }

    fn unwatch(&mut self, unwanted: impl Fn(i32, &Directory) -> bool) {
        let Some(instance) = &self.inotify else { return };
        for (watch, _) in self.watched.extract_if(|watch, directory| unwanted(*watch, directory)) {
            // The kernel has dropped it already if the directory is gone.
            let _ = inotify::remove_watch(instance, watch);
        }
    }
}

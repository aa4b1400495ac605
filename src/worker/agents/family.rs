//! Finds every process that a turn started.
//!
//! Each turn's agent carries a mark in its soft limit on file locks, which Linux stores and does not
//! enforce. Children inherit it. Unlike a process group, a parent or a variable in the environment, it
//! survives `setsid`, a double fork, `env -i` and a server that rewrites its title, and anyone can read it.

use std::{collections::HashSet, fs};

use rustix::process::{Pid, Resource, Rlimit, Signal};
use tokio::process::Command;

/// The high half names a worker, and the low half counts its turns.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Mark(u64);

impl Mark {
    pub fn for_new_worker() -> Self {
        Self(fastrand::u64(1..1 << 30) << 32)
    }

    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }

    fn limit(self) -> Rlimit {
        Rlimit { current: Some(self.0), ..rustix::process::getrlimit(Resource::Locks) }
    }

    /// Where a hard limit forbids the mark, only the process group is left to go by.
    #[allow(unsafe_code)]
    pub fn put_on_child(self, command: &mut Command) {
        let limit = self.limit();
        // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
        unsafe {
            command.pre_exec(move || {
                let _ = rustix::process::setrlimit(Resource::Locks, limit);
                Ok(())
            });
        }
    }

    /// From now on, what this process starts belongs to this turn.
    pub fn put_on(self, pid: Pid) {
        let _ = rustix::process::prlimit(Some(pid), Resource::Locks, self.limit());
    }

    fn of(pid: Pid) -> Option<Self> {
        let limits = fs::read_to_string(format!("/proc/{pid}/limits")).ok()?;
        let soft = limits.split_once("Max file locks")?.1.split_whitespace().next()?;
        soft.parse().ok().map(Self)
    }
}

#[derive(Debug, Clone, Copy)]
pub enum Family {
    /// What one turn started, and the group of its agent if that still runs.
    Turn(Mark, Option<Pid>),
    /// What one turn started outside the group of its agent, which lives on with its helpers.
    Strays(Mark, Pid),
    /// What any turn of this worker started.
    AllTurns(Mark),
}

struct Member {
    pid: Pid,
    is_zombie: bool,
}

impl Family {
    pub fn is_gone(self) -> bool {
        self.members().all(|member| member.is_zombie)
    }

    pub fn terminate(self) {
        // Listed first, so that what a handler starts in order to clean up is not signalled too.
        for member in self.members().collect::<Vec<_>>() {
            let _ = rustix::process::kill_process(member.pid, Signal::TERM);
        }
    }

    /// A killed process can't fork, so a pass that finds nobody new is the last.
    pub fn kill(self) {
        let mut killed = HashSet::new();
        loop {
            let before = killed.len();
            for member in self.members() {
                killed.insert(member.pid);
                let _ = rustix::process::kill_process(member.pid, Signal::KILL);
            }
            if killed.len() == before {
                return;
            }
        }
    }

    fn members(self) -> impl Iterator<Item = Member> {
        fs::read_dir("/proc").into_iter().flatten().filter_map(move |entry| {
            self.member(Pid::from_raw(entry.ok()?.file_name().to_str()?.parse().ok()?)?)
        })
    }

    fn member(self, pid: Pid) -> Option<Member> {
        // The name comes first, in parentheses, and may hold any bytes.
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let mut fields = str::from_utf8(&stat[memchr::memrchr(b')', &stat)? + 1..]).ok()?.split_whitespace();
        let (state, group) = (fields.next()?, fields.nth(1)?.parse::<i32>().ok()?);
        let led_by = |leader: Pid| leader.as_raw_pid() == group;
        let belongs = match self {
            Self::Turn(mark, leader) => leader.is_some_and(led_by) || Mark::of(pid)? == mark,
            Self::Strays(mark, leader) => !led_by(leader) && Mark::of(pid)? == mark,
            Self::AllTurns(mark) => Mark::of(pid)?.0 >> 32 == mark.0 >> 32,
        };
        belongs.then_some(Member { pid, is_zombie: state == "Z" })
    }
}

//! What goes wrong, and how often.

use std::time::Duration;

use fastrand::Rng;
use jiff::Timestamp;

use super::world::{Port, State};
use crate::{
    clock,
    model::{Code, Result},
    runtime::Fault,
};

/// Below every deadline of the actors, so that being late is never taken for a hang.
pub const LATEST: Duration = Duration::from_secs(4);

#[derive(Debug, Clone, Copy)]
pub enum Blow {
    Actor(Fault),
    KillDaemon,
    KillContainer,
    RemoveContainer,
    CutStreams,
    EngineOutage,
    FullDatabase,
    MemoryPressure,
}

pub const BLOWS: [Blow; 12] = [
    Blow::Actor(Fault::Kill),
    Blow::Actor(Fault::Panic),
    Blow::Actor(Fault::Hang),
    Blow::Actor(Fault::Error),
    Blow::Actor(Fault::FailStart),
    Blow::KillDaemon,
    Blow::KillContainer,
    Blow::RemoveContainer,
    Blow::CutStreams,
    Blow::EngineOutage,
    Blow::FullDatabase,
    Blow::MemoryPressure,
];

/// A way in which the fake world breaks its promises, to show that the checks can fail.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Flaw {
    DatabaseDropsOutput,
    SpoolDiesWithContainer,
    WorkerHidesTasks,
    ArchiveIsEmpty,
    HomeStays,
}

/// Each run has only some kinds of fault, since one kind can hide what another would show. Odds are per thousand.
#[derive(Default)]
pub struct Weather {
    blows: Vec<Blow>,
    strikes: u32,
    failed_calls: u32,
    lost_replies: u32,
    slow_replies: u32,
    late_replies: u32,
}

impl Weather {
    pub fn pick(random: &mut Rng) -> Self {
        let blows = BLOWS.into_iter().filter(|_| random.bool()).collect();
        let mut one_of = |odds: [u32; 3]| odds[random.usize(..3)];
        Self {
            blows,
            strikes: one_of([5, 20, 60]),
            failed_calls: one_of([0, 0, 30]),
            lost_replies: one_of([0, 20, 100]),
            slow_replies: one_of([100, 250, 750]),
            late_replies: one_of([0, 5, 30]),
        }
    }

    pub fn is_stormy(&self) -> bool {
        self.strikes > 0
    }
}

/// When each lasting fault ends.
#[derive(Default)]
pub struct Spells {
    pub outage: Timestamp,
    pub full_database: Timestamp,
    pub memory_pressure: Timestamp,
    /// Only a scripted run has this one.
    pub children_are_stuck: bool,
}

impl State {
    fn happens(&mut self, odds: u32, what: &str) -> bool {
        let happens = self.random.u32(..1000) < odds;
        if happens {
            self.log(format_args!("FAULT {what}"));
            self.reach(what);
        }
        happens
    }

    pub fn calm_down(&mut self) {
        (self.weather, self.spells) = Default::default();
        self.log("the faults stop");
    }

    pub fn delay(&mut self) -> Duration {
        let is_late = self.happens(self.weather.late_replies, "a late reply");
        // Timers are most of what a run costs, so many calls take no time at all.
        let takes_time = self.random.u32(..1000) < self.weather.slow_replies.max(50);
        Duration::from_millis(match (is_late, takes_time) {
            (true, _) => self.random.u64(..LATEST.as_millis() as u64),
            (false, true) => self.random.u64(1..5),
            (false, false) => 0,
        })
    }

    pub fn loses_reply(&mut self) -> bool {
        self.happens(self.weather.lost_replies, "a lost reply")
    }

    /// Fails a call before it has any effect.
    pub fn admit(&mut self, port: Port) -> Result<()> {
        let code = match port {
            Port::Disk => return Ok(()),
            Port::Engine if clock::now() < self.spells.outage => {
                return Err(Code::DockerUnavailable.error("the engine is down"));
            }
            Port::Engine => Code::DockerFailed,
            Port::Store => Code::StoreFailed,
            Port::Worker => Code::WorkerUnavailable,
        };
        if self.happens(self.weather.failed_calls, "a failed call") {
            Err(code.error("it failed"))
        } else {
            Ok(())
        }
    }

    /// Perhaps deals a blow. This is asked just before and just after every effect.
    pub fn strike(&mut self) -> bool {
        if self.random.u32(..1000) >= self.weather.strikes {
            return false;
        }
        let Some(&blow) = self.random.choice(&self.weather.blows) else { return false };
        if let Some(target) = self.deal(blow) {
            self.log(format_args!("FAULT {blow:?} {target}"));
            self.reach(format_args!("{blow:?}"));
        }
        true
    }

    /// Gives what it hit, unless there was nothing to hit.
    fn deal(&mut self, blow: Blow) -> Option<String> {
        let until = clock::now() + Duration::from_millis(self.random.u64(..LATEST.as_millis() as u64));
        match blow {
            Blow::Actor(fault) => {
                // Most of a tree is idle, so the actors that every effect passes through get more than their share.
                let mut actors = self.book.tree();
                if self.random.bool() {
                    actors.retain(|actor| actor.path.starts_with("/sessions") || actor.path == "/store");
                }
                let path = self.random.choice(actors)?.path;
                self.book.get(&path)?.inject(fault);
                self.hung.extend((fault == Fault::Hang).then(|| path.clone()));
                return Some(path);
            }
            Blow::KillDaemon => {
                self.book.get("/")?.inject(Fault::Kill);
                self.end_daemon();
            }
            Blow::KillContainer | Blow::RemoveContainer => {
                let id = self.random.choice(self.containers.keys())?.clone();
                self.end_container(&id, 137);
                if matches!(blow, Blow::RemoveContainer) {
                    self.containers.remove(&id);
                }
                return Some(id.to_string());
            }
            Blow::CutStreams => {
                self.subscribers.clear();
                let workers = self.containers.values_mut().filter_map(|container| container.worker.as_mut());
                workers.for_each(|worker| worker.followers.clear());
            }
            Blow::EngineOutage => {
                self.subscribers.clear();
                self.spells.outage = until;
            }
            Blow::FullDatabase => self.spells.full_database = until,
            // Long enough for a sample to see it.
            Blow::MemoryPressure => self.spells.memory_pressure = until + Duration::from_secs(10),
        }
        Some(String::new())
    }
}

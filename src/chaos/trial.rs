//! What the users and the faults of one run share. All of it runs on one thread.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    path::Path,
    process::ExitStatus,
    time::Duration,
};

use anyhow::Result;
use berth_actors::{
    engine::Reconcile,
    model::{self, Code, SessionId},
    root::Reload,
};
use futures_util::FutureExt;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::{
    check::{self, Property, Targets, Violation},
    rig::Rig,
    snapshot::{Snapshot, snapshot},
    survey::Survey,
};

/// Far longer than any recovery, so that a slow machine is not taken for a broken promise. Finding a hang
/// of the store and then one of `/sessions` takes 45 s.
pub const PATIENCE: Duration = Duration::from_secs(120);
const REAP_INTERVAL: Duration = Duration::from_millis(5);
/// The daemon does the same every 30 s.
const RECONCILE_AFTER: Duration = Duration::from_secs(5);

pub struct Trial {
    pub rig: Rig,
    pub targets: RefCell<Targets>,
    pub turns: Cell<u64>,
    pub sessions: Cell<u64>,
    pub reclaims: Cell<u64>,
    /// Counts the daemons that were started.
    pub boots: Cell<u64>,
    history: RefCell<Vec<String>>,
    violations: RefCell<Vec<Violation>>,
    /// What each user or fault is waiting for.
    waits: RefCell<BTreeMap<u64, String>>,
    numbers: Cell<u64>,
    untouched: Snapshot,
}

/// Names a wait for as long as it lasts, in case it turns out to be the one that never ends.
pub struct Wait<'a>(&'a Trial, u64);

impl Wait<'_> {
    pub fn is_for(&self, what: String) {
        self.0.waits.borrow_mut().insert(self.1, what);
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        self.0.waits.borrow_mut().remove(&self.1);
    }
}

/// Looks often at first, so that a quick recovery is timed closely and a slow one costs little.
pub async fn pause_since(start: Instant) {
    sleep((start.elapsed() / 5).clamp(Duration::from_millis(2), Duration::from_millis(250))).await;
}

fn users_files(rig: &Rig) -> Result<Snapshot> {
    Ok(snapshot(&rig.lent)?.into_iter().chain(snapshot(&rig.origin)?).collect())
}

impl Trial {
    pub async fn new(binary: &Path) -> Result<Self> {
        let rig = Rig::new(binary).await?;
        Ok(Self {
            untouched: users_files(&rig)?,
            rig,
            targets: RefCell::default(),
            turns: Cell::default(),
            sessions: Cell::default(),
            reclaims: Cell::default(),
            boots: Cell::default(),
            history: RefCell::default(),
            violations: RefCell::default(),
            waits: RefCell::default(),
            numbers: Cell::default(),
        })
    }

    pub fn next_number(&self) -> u64 {
        self.numbers.replace(self.numbers.get() + 1)
    }

    /// The time is as in the daemon's log.
    pub fn note(&self, what: impl Display) {
        self.history.borrow_mut().push(format!("{:.6} {what}", Timestamp::now()));
    }

    pub fn report(&self, violations: impl IntoIterator<Item = Violation>) {
        for violation in violations {
            self.note(format_args!("VIOLATION {violation}"));
            self.violations.borrow_mut().push(violation);
        }
    }

    pub fn violations(&self) -> Vec<Violation> {
        self.violations.borrow().clone()
    }

    pub fn has_failed(&self) -> bool {
        !self.violations.borrow().is_empty()
    }

    /// What was asked and injected, and what the daemons logged, in order of time.
    pub fn history(&self) -> Vec<String> {
        let mut lines = self.history.borrow().clone();
        lines.extend(self.rig.log().lines().map(Into::into));
        lines.sort_by(|left, right| left.split(' ').next().cmp(&right.split(' ').next()));
        lines
    }

    pub fn wait_for(&self, what: impl Display) -> Wait<'_> {
        let wait = Wait(self, self.next_number());
        wait.is_for(what.to_string());
        wait
    }

    /// Repeats a request until it is answered, or refused for a reason that neither passes nor is `passing`.
    pub async fn insist<T>(
        &self,
        what: impl Display,
        passing: &[Code],
        mut attempt: impl AsyncFnMut() -> model::Result<T>,
    ) -> model::Result<T> {
        let (wait, start, mut last) = (self.wait_for(&what), Instant::now(), None);
        loop {
            let error = match attempt().await {
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            if last.as_ref() != Some(&error) {
                self.note(format_args!("{what}: {error}"));
            }
            if !(error.is_transient()
                || error.code == Code::DaemonUnavailable
                || passing.contains(&error.code))
            {
                return Err(model::Error { message: format!("{what}: {error}"), ..error });
            }
            wait.is_for(format!("{what} ({error})"));
            last = Some(error);
            sleep(Duration::from_millis(20)).await;
            pause_since(start).await;
        }
    }

    /// Gives up on `work`, as a violation, once it has outlasted the faults by [`PATIENCE`].
    pub async fn bounded<T>(&self, calm: impl Future, work: impl Future<Output = T>) -> Option<T> {
        let work = std::pin::pin!(work);
        let overdue = calm.then(|_| sleep(PATIENCE)).map(|()| {
            let waits = self.waits.borrow();
            let waits: Vec<_> = waits.values().map(String::as_str).collect();
            let detail = format!("{PATIENCE:?} with no fault did not end these waits: {}", waits.join("; "));
            self.report([Property::Recovery.broken(None, detail)]);
        });
        tokio::select! {
            result = work => Some(result),
            () = overdue => None,
        }
    }

    /// Starts daemon after daemon, as systemd would. `judge` gives the pause before the next, or what was
    /// wrong with an exit, which ends this.
    pub async fn keep_daemon(&self, judge: impl Fn(ExitStatus) -> Result<Duration, String>) -> Result<()> {
        loop {
            self.rig.start_daemon()?;
            self.boots.update(|boots| boots + 1);
            let status = loop {
                sleep(REAP_INTERVAL).await;
                if let Some(status) = self.rig.reap_daemon() {
                    break status;
                }
            };
            match judge(status) {
                Ok(downtime) => sleep(downtime).await,
                Err(wrong) => {
                    let log = self.rig.log();
                    let detail = format!("{wrong} ({status}): {}", log.lines().last().unwrap_or_default());
                    self.report([Property::Recovery.broken(None, detail)]);
                    return Ok(());
                }
            }
        }
    }

    /// Waits until `judge` finds no fault with a survey, and reports what it still finds after [`PATIENCE`].
    pub async fn await_survey(&self, judge: impl Fn(&Survey) -> Vec<Violation>) {
        let (start, mut reconciled) = (Instant::now(), Instant::now());
        loop {
            let found = match tokio::time::timeout(PATIENCE, Survey::take(&self.rig)).await {
                Ok(Ok(survey)) => judge(&survey),
                Ok(Err(error)) => vec![Property::Recovery.broken(None, format!("no survey: {error:#}"))],
                Err(_) => vec![Property::Recovery.broken(None, "a survey got no answer")],
            };
            if found.is_empty() || start.elapsed() > PATIENCE {
                return self.report(found);
            }
            if reconciled.elapsed() > RECONCILE_AFTER {
                self.note(format_args!("reconcile, as still {}", found[0]));
                let reconcile = self.rig.api.ask("/engine", &Reconcile {});
                let _ = tokio::time::timeout(PATIENCE, reconcile).await;
                reconciled = Instant::now();
            }
            sleep(Duration::from_millis(50)).await;
            pause_since(start).await;
        }
    }

    /// With no request in flight, and `open` the sessions that should exist.
    pub async fn check_at_rest(&self, open: BTreeSet<SessionId>) {
        self.await_survey(|survey| check::agreement(survey, &open)).await;
        self.check_users_files();
    }

    /// With no session open. It leaves the pool empty.
    pub async fn check_vacancy(&self) -> Result<()> {
        self.keep_warm(0).await?;
        self.await_survey(check::vacancy).await;
        Ok(())
    }

    /// Through the config, so that it holds for later daemons too.
    pub async fn keep_warm(&self, standbys: usize) -> Result<()> {
        self.rig.configure(standbys)?;
        let reload = self.insist("reload", &[], async || self.rig.api.ask("/", &Reload {}).await);
        self.bounded(std::future::ready(()), reload).await.transpose()?;
        Ok(())
    }

    pub fn check_users_files(&self) {
        self.report(check::untouched(&self.untouched, &users_files(&self.rig).unwrap_or_default()));
    }
}

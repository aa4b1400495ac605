//! A campaign is a series of rounds. In each, users work under a storm of faults, and then all is checked.
//!
//! The checks come often because a later fault would restart, and so hide, whatever an earlier one wedged.
//! One daemon serves the first half, so that whatever it leaks adds up. The second half ends daemons too.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    fs,
    future::ready,
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result};
use berth_actors::{model::Progress, runtime::Status};
use fastrand::Rng;
use futures_util::{
    FutureExt, StreamExt,
    future::{join, join_all},
};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    Property, Recoveries, Report, Resources, check,
    faults::{DECK, Fault, Injector},
    trial::{PATIENCE, Trial},
    user,
};

const USERS: usize = 4;
const ROUND_FAULTS: u64 = 250;
const LONGEST_GAP_MS: u64 = 150;
/// The parts of a campaign at which the first daemon's resources are measured.
const WARMED_UP: f64 = 0.125;
const HALF: f64 = 0.5;
/// Tasks and connections end a moment after what they served.
const SETTLE_WITHIN: Duration = Duration::from_secs(20);

/// It ends at whichever bound comes first.
#[derive(Debug, Clone, Copy)]
pub struct Plan {
    pub seed: u64,
    pub faults: Option<u64>,
    pub duration: Option<Duration>,
}

struct Campaign<'a> {
    plan: Plan,
    trial: &'a Trial,
    injector: &'a Injector<'a>,
    start: Instant,
    faults: Cell<u64>,
    times: RefCell<BTreeMap<&'static str, Vec<Option<Duration>>>>,
    resources: RefCell<Vec<Resources>>,
}

/// Gives no report if `abort` came first. Either way nothing is left behind.
pub async fn run(
    binary: &Path,
    plan: Plan,
    mut show: impl FnMut(&Progress),
    abort: impl Future,
) -> Result<Option<Report>> {
    let trial = Trial::new(binary).await?;
    let report = {
        let injector = Injector::new(&trial);
        let campaign = Campaign {
            plan,
            trial: &trial,
            injector: &injector,
            start: Instant::now(),
            faults: Cell::default(),
            times: RefCell::default(),
            resources: RefCell::default(),
        };
        let showing = async {
            loop {
                show(&campaign.progress());
                sleep(Duration::from_millis(200)).await;
            }
        };
        let ended = tokio::select! {
            kept = trial.keep_daemon(|status| injector.judge_exit(status)) => kept.map(Some),
            conducted = campaign.conduct() => conducted.map(Some),
            _ = abort => Ok(None),
            () = showing => Ok(None),
        };
        ended.map(|ended| ended.map(|()| campaign.report()))
    };
    trial.rig.dismantle().await?;
    report
}

impl Campaign<'_> {
    fn part_done(&self) -> f64 {
        let of_faults = self.plan.faults.map(|most| self.faults.get() as f64 / most as f64);
        let of_time = self.plan.duration.map(|most| self.start.elapsed().div_duration_f64(most));
        of_faults.unwrap_or_default().max(of_time.unwrap_or_default())
    }

    fn progress(&self) -> Progress {
        let (done, total) = match self.plan {
            Plan { faults: Some(most), duration: None, .. } => (self.faults.get(), most),
            _ => ((self.part_done().min(1.0) * 100.0) as u64, 100),
        };
        let activity = format!("Injecting faults with the seed {}", self.plan.seed);
        Progress { activity, done, total, unit_is_bytes: false }
    }

    fn report(&self) -> Report {
        let (trial, times) = (self.trial, self.times.borrow());
        let recoveries =
            DECK.map(|(_, name, _)| Recoveries::of(name, times.get(name).map_or(&[], Vec::as_slice)));
        Report {
            seed: self.plan.seed,
            faults: self.faults.get(),
            turns: trial.turns.get(),
            sessions: trial.sessions.get(),
            reclaims: trial.reclaims.get(),
            seconds: self.start.elapsed().as_secs(),
            recoveries: recoveries.into(),
            resources: self.resources.borrow().clone(),
            violations: trial.violations(),
            history: if trial.has_failed() { trial.history() } else { Vec::new() },
        }
    }

    async fn conduct(&self) -> Result<()> {
        let (trial, mut random) = (self.trial, Rng::with_seed(self.plan.seed));
        for until in [WARMED_UP, HALF, 1.0] {
            trial.keep_warm(1).await?;
            // However short the campaign, each stage has a round.
            while !trial.has_failed() {
                self.round(until, &mut random).await;
                if self.part_done() >= until {
                    break;
                }
            }
            if !trial.has_failed() {
                trial.check_vacancy().await?;
            }
            if trial.has_failed() {
                break;
            }
            if until <= HALF {
                self.measure().await?;
            }
        }
        Ok(())
    }

    async fn round(&self, until: f64, random: &mut Rng) {
        let (trial, calm) = (self.trial, CancellationToken::new());
        let users = join_all((0..USERS).map(|_| user::work(trial, random.fork(), &calm)));
        let stormy = join(users, self.storm(until, random.fork(), &calm));
        let Some((visits, ())) = trial.bounded(calm.cancelled(), stormy).await else { return };
        let visits: Vec<_> = visits.into_iter().flatten().collect();
        if !trial.has_failed() {
            trial.check_at_rest(visits.iter().map(|visit| visit.id.clone()).collect()).await;
        }
        let closing = visits.into_iter().map(|visit| user::close_in_calm(trial, visit));
        trial.bounded(ready(()), join_all(closing)).await;
        trial.check_users_files();
    }

    /// Injects faults without waiting for recoveries, and ends once they have all come.
    async fn storm(&self, until: f64, mut random: Rng, calm: &CancellationToken) {
        let (trial, (injected, mut recoveries)) = (self.trial, mpsc::unbounded_channel());
        let injecting = async move {
            let (last, mut deck, mut landed) = (self.faults.get() + ROUND_FAULTS, Vec::new(), Instant::now());
            while self.faults.get() < last && self.part_done() < until && !trial.has_failed() {
                sleep(Duration::from_millis(random.u64(..LONGEST_GAP_MS))).await;
                let Some((fault, name)) = deck.pop() else {
                    deck = shuffled_deck(until > HALF, &mut random);
                    continue;
                };
                let mut random = random.fork();
                match timeout(PATIENCE, self.injector.inject(fault, &mut random)).await {
                    Ok(Some(recovery)) => {
                        self.faults.update(|faults| faults + 1);
                        let _ = injected.send(recovery.map(move |time| (name, time)));
                        landed = Instant::now();
                    }
                    _ if landed.elapsed() < PATIENCE => {}
                    _ => {
                        let detail = format!("for {PATIENCE:?} the daemon took no fault, such as: {name}");
                        trial.report([Property::Recovery.broken(None, detail)]);
                    }
                }
            }
            trial.rig.proxy.heal();
            trial.note("the faults stop");
            calm.cancel();
        };
        let recovering = futures_util::stream::poll_fn(|cx| recoveries.poll_recv(cx))
            .buffer_unordered(usize::MAX)
            .for_each(|(name, time)| {
                self.times.borrow_mut().entry(name).or_default().push(time);
                ready(())
            });
        join(injecting, recovering).await;
    }

    async fn measure(&self) -> Result<()> {
        let (first, start) = (self.resources.borrow().first().copied(), Instant::now());
        loop {
            let now = self.resources().await?;
            let found = first.map(|first| check::flat(first, now)).unwrap_or_default();
            if found.is_empty() || start.elapsed() > SETTLE_WITHIN {
                self.trial.report(found);
                self.resources.borrow_mut().push(now);
                return Ok(());
            }
            sleep(Duration::from_millis(250)).await;
        }
    }

    async fn resources(&self) -> Result<Resources> {
        let rig = &self.trial.rig;
        let status = timeout(PATIENCE, rig.api.ask("/", &Status {})).await??;
        let process = format!("/proc/{}", rig.daemon_pid().context("the daemon is gone")?);
        let facts = fs::read_to_string(format!("{process}/status"))?;
        let kib = facts.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next());
        Ok(Resources {
            after_faults: self.faults.get(),
            memory: kib.context("the kernel doesn't tell the daemon's memory")?.parse::<u64>()? << 10,
            tasks: status.detail["tasks"].as_u64().context("the daemon doesn't tell its tasks")?,
            descriptors: fs::read_dir(format!("{process}/fd"))?.count() as u64,
        })
    }
}

/// A deck, and not a draw each time, so that a short campaign has every kind of fault.
fn shuffled_deck(ends_daemons: bool, random: &mut Rng) -> Vec<(Fault, &'static str)> {
    let kinds = DECK.into_iter().filter(|(fault, ..)| ends_daemons || !matches!(fault, Fault::Daemon(_)));
    let mut deck: Vec<_> =
        kinds.flat_map(|(fault, name, count)| std::iter::repeat_n((fault, name), count)).collect();
    random.shuffle(&mut deck);
    deck
}

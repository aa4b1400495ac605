//! Faults on request: one in the user's daemon, or a campaign of them in a scratch one.

use std::{env, io::Write, time::Duration};

use berth_actors::{
    limits::MIB,
    model::{Code, Error, Result},
    root,
    runtime::Fault,
};
use clap::{Args, Subcommand};
use futures_util::future::select_all;
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    chaos::{self, Plan, Recoveries, Report, Resources},
    cli::{
        client::{Client, Retry},
        console::Console,
        exit,
        progress::Meter,
        route::ActorPath,
        table, text,
    },
};

const DEFAULT_DURATION: Duration = Duration::from_secs(60);
const SHOWN_HISTORY: usize = 40;

/// Inject faults, to see Berth recover
#[derive(Args)]
#[command(after_help = "Examples:
  berth chaos kill /store
  berth chaos hang /sessions/scratch/stream
  berth chaos run --faults 500")]
pub struct Chaos {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Kill an actor
    #[command(after_help = "Example:\n  berth chaos kill /store")]
    Kill(Target),
    /// Make an actor panic
    #[command(after_help = "Example:\n  berth chaos panic /sessions/scratch")]
    Panic(Target),
    /// Make an actor hang, until its supervisor notices
    #[command(after_help = "Example:\n  berth chaos hang /sessions/scratch/stream")]
    Hang(Target),
    /// Make an actor fail with an error
    #[command(after_help = "Example:\n  berth chaos error /engine")]
    Error(Target),
    /// Kill an actor, and make its next start fail
    #[command(after_help = "Example:\n  berth chaos fail-start /sessions/scratch/lease")]
    FailStart(Target),
    Run(Run),
}

#[derive(Args)]
struct Target {
    /// As `berth tree` shows it; a session may go by its name or a prefix of its id. The config must have
    /// `chaos = true`
    path: String,
}

/// Run a checked campaign of faults on a scratch daemon
///
/// It needs Docker and git, and leaves your own daemon and sessions alone. It exits with 1 if a guarantee
/// was broken.
#[derive(Args)]
#[command(after_help = "Examples:
  berth chaos run
  berth chaos run --seed 7 --faults 2000")]
struct Run {
    /// Fixes the order of the faults and of the requests, though not their timing [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Stop injecting after this long, such as 90s or 1h [default: 1m, without --faults]
    #[arg(long, value_name = "D", value_parser = some_time)]
    duration: Option<Duration>,
    /// Stop after this many faults
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    faults: Option<u64>,
}

fn some_time(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if duration.is_zero() { Err("a campaign takes some time".into()) } else { Ok(duration) }
}

impl Chaos {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let (fault, Target { path }) = match self.action {
            Action::Kill(target) => (Fault::Kill, target),
            Action::Panic(target) => (Fault::Panic, target),
            Action::Hang(target) => (Fault::Hang, target),
            Action::Error(target) => (Fault::Error, target),
            Action::FailStart(target) => (Fault::FailStart, target),
            Action::Run(run) => return run.run(console).await,
        };
        ActorPath::parse(&path)?;
        let chaos = root::Chaos { path, fault };
        console.answer(&client.ask(&ActorPath::ROOT, &chaos, Retry::IfUnseen).await?, |_| String::new())?;
        Ok(exit::SUCCESS)
    }
}

impl Run {
    async fn run(self, console: Console) -> Result<u8> {
        let Self { seed, duration, faults } = self;
        // Small enough to survive any reader of JSON.
        let seed = seed.unwrap_or_else(|| fastrand::u32(..).into());
        let plan = Plan { seed, faults, duration: duration.or(faults.is_none().then_some(DEFAULT_DURATION)) };
        let report = campaign(plan, console).await.map_err(|error| {
            let code = error.downcast_ref::<Error>().map_or(Code::Internal, |cause| cause.code);
            code.error(format_args!("{error:#}"))
        })?;
        let Some(report) = report else {
            console.note("the campaign was interrupted, and its daemon and containers are gone");
            return Ok(exit::INTERRUPTED);
        };
        if console.json {
            console.print(text::json_line(&serde_json::json!(report).to_string()))?;
        } else {
            console.print(figures(&report) + &verdict(&report))?;
        }
        Ok(if report.violations.is_empty() { exit::SUCCESS } else { exit::FAILURE })
    }
}

async fn campaign(plan: Plan, console: Console) -> anyhow::Result<Option<Report>> {
    let mut signals =
        [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?, signal(SignalKind::hangup())?];
    let abort = select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv())));
    let mut meter = Meter::new(console);
    chaos::run(&env::current_exe()?, plan, |progress| meter.show(progress), abort).await
}

fn figures(Report { recoveries, resources, .. }: &Report) -> String {
    let time = |millis: Option<f64>| table::or_dash(millis.map(|millis| format!("{millis:.1} ms")));
    let recoveries =
        recoveries.iter().map(|&Recoveries { fault, count, timed, median_ms, p99_ms, max_ms }| {
            [fault.into(), count.to_string(), timed.to_string(), time(median_ms), time(p99_ms), time(max_ms)]
        });
    let resources = resources.iter().map(|&Resources { after_faults, memory, tasks, descriptors }| {
        let memory = format!("{:.1} MiB", memory as f64 / MIB as f64);
        [format!("after {after_faults} faults"), memory, tasks.to_string(), descriptors.to_string()]
    });
    format!(
        "{}\n{}\n",
        table::with_heading(["FAULT", "COUNT", "TIMED", "MEDIAN", "P99", "MAX"], recoveries),
        table::with_heading(["ONE DAEMON", "MEMORY", "TASKS", "DESCRIPTORS"], resources)
    )
}

fn verdict(report: &Report) -> String {
    let Report { seed, faults, turns, sessions, reclaims, seconds, violations, history, .. } = report;
    let counts = format!("faults: {faults}, turns: {turns}, sessions: {sessions}, reclaims: {reclaims}");
    let summary = format!("Seed {seed} ran for {seconds} s ({counts})");
    let Some(first) = violations.first() else { return format!("{summary}, with no violation.\n") };

    let (session, found) = (first.session.as_ref().map_or("", |id| id.as_str()), first.to_string());
    let earlier = history.iter().take_while(|line| !line.ends_with(&found));
    // A session's transcript is in the history too, but only the file has room for it.
    let transcript = format!("{session} has {{");
    let relevant: Vec<_> =
        earlier.filter(|line| line.contains(session) && !line.contains(&transcript)).collect();
    let latest = relevant[relevant.len().saturating_sub(SHOWN_HISTORY)..].iter().map(ToString::to_string);
    let indented = |line: String| format!("  {}\n", text::one_line(&line));
    let saved = match save(history) {
        Ok(path) => format!("The whole history is in {}.", path.display()),
        Err(error) => format!("The whole history could not be saved: {error}."),
    };
    format!(
        "{summary}, with these violations:\n{}\nBefore the first:\n{}\n{saved} Try again with --seed {seed}.\n",
        violations.iter().map(ToString::to_string).map(indented).collect::<String>(),
        latest.map(indented).collect::<String>(),
    )
}

fn save(history: &[String]) -> std::io::Result<std::path::PathBuf> {
    let (mut file, path) =
        tempfile::Builder::new().prefix("berth-chaos-").suffix(".log").tempfile()?.keep()?;
    writeln!(file, "{}", history.join("\n")).map(|()| path)
}

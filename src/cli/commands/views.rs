//! Commands that describe sessions.

use berth_actors::{
    model::{Result, SessionState},
    session::{self, SessionView},
    sessions::List,
};
use clap::Args;
use jiff::Timestamp;

use crate::cli::{
    activity,
    client::{Client, Retry},
    console::Console,
    exit,
    route::{ActorPath, Session},
    table::{self, or_dash},
    text,
};

/// List sessions, oldest first
#[derive(Args)]
#[command(after_help = "Examples:
  berth ls
  berth ls -q --state busy,starting | xargs berth wait")]
pub struct Ls {
    /// Print only their ids
    #[arg(short, long)]
    quiet: bool,
    /// Only those in these states: starting, idle, busy, asleep, failed or archived
    #[arg(long = "state", value_name = "STATE", value_delimiter = ',', value_parser = state)]
    states: Vec<SessionState>,
}

fn state(word: &str) -> serde_json::Result<SessionState> {
    serde_json::from_value(word.into())
}

impl Ls {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let answer =
            client.ask(&ActorPath::sessions(), &List { states: self.states }, Retry::ForAMinute).await?;
        console.answer(&answer, |sessions| {
            if self.quiet {
                return sessions.iter().map(|session| format!("{}\n", session.id)).collect();
            }
            let now = Timestamp::now();
            let heading = ["ID", "NAME", "STATE", "AGENT", "IMAGE", "ACTIVE", "COST", "REQUESTS", "SOURCE"];
            table::with_heading(heading, sessions.into_iter().map(|session| row(session, now)))
        })?;
        Ok(exit::SUCCESS)
    }
}

fn row(session: SessionView, now: Timestamp) -> [String; 9] {
    [
        session.id.to_string(),
        or_dash(session.name),
        text::word(session.state)
            + if session.waiting_since.is_some() { ",waiting" } else { "" }
            + if session.pinned { ",pinned" } else { "" }
            + if session.recovered { ",recovered" } else { "" },
        or_dash(session.agent),
        session.image,
        age(now.duration_since(session.updated_at).as_secs()),
        or_dash(session.usage.cost.map(activity::dollars)),
        or_dash(Some(session.requests.len()).filter(|&count| count > 0)),
        or_dash(
            session
                .repo
                .or_else(|| session.branch.is_none().then(|| session.lease.root.display().to_string())),
        ),
    ]
}

fn age(seconds: i64) -> String {
    let larger = [(86400, 'd'), (3600, 'h'), (60, 'm')].into_iter().find(|&(length, _)| seconds >= length);
    let (length, unit) = larger.unwrap_or((1, 's'));
    format!("{}{unit}", seconds.max(0) / length)
}

/// Describe one session in full
#[derive(Args)]
#[command(after_help = "Examples:
  berth show scratch
  cd \"$(berth show scratch --json | jq -r .lease.root)\"")]
pub struct Show {
    /// An id, a unique prefix of one, or a name
    session: String,
}

impl Show {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let session = Session::parse(&self.session)?;
        console.answer(&client.ask(session.actor(), &session::Show {}, Retry::ForAMinute).await?, details)?;
        Ok(exit::SUCCESS)
    }
}

fn details(session: SessionView) -> String {
    let queued: Vec<_> = session.queued_turns.iter().map(|turn| format!("turn {turn}")).collect();
    let requests: Vec<_> =
        session.requests.iter().map(|request| format!("{} ({})", request.id, request.tool)).collect();
    let released = if session.lease.released { ", released" } else { "" };
    let fields = [
        ("id", Some(session.id.to_string())),
        ("name", session.name.map(|name| name.to_string())),
        ("state", Some(text::word(session.state))),
        ("problem", session.problem),
        ("pinned", session.pinned.then(|| "yes".into())),
        ("recovered", session.recovered.then(|| "from the disk or Docker, ahead of the database".into())),
        ("agent", Some(or_dash(session.agent))),
        ("image", Some(session.image)),
        ("profile", Some(session.profile)),
        ("container", Some(or_dash(session.container.map(|container| format!("{:.12}", container.id))))),
        ("directory", Some(session.lease.root.display().to_string())),
        ("ownership", Some(text::word(session.lease.ownership) + released)),
        ("repo", session.repo),
        ("base", session.base.map(|commit| commit.to_string())),
        ("branch", session.branch),
        ("running", session.installing.then(|| "the install".into())),
        ("last install", session.last_install.as_ref().map(text::install_ending)),
        ("running", session.running_turn.map(|turn| format!("turn {turn}"))),
        ("queued", (!queued.is_empty()).then(|| queued.join(", "))),
        ("waiting", session.waiting_since.map(|since| format!("for another turn to end, since {since:.0}"))),
        ("last turn", session.last_turn.map(|turn| text::ending(turn, None))),
        ("usage", (session.usage != Default::default()).then(|| activity::spending(&session.usage))),
        ("requests", (!requests.is_empty()).then(|| requests.join(", "))),
        ("last event", Some(session.last_seq.to_string())),
        ("created", Some(format!("{:.0}", session.created_at))),
        ("updated", Some(format!("{:.0}", session.updated_at))),
    ];
    table::render(fields.into_iter().filter_map(|(label, value)| Some([label.into(), value?])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_age_is_in_its_largest_unit_and_never_negative() {
        assert_eq!([-5, 59, 60, 7199, 86400 * 40].map(age), ["0s", "59s", "1m", "1h", "40d"]);
    }
}

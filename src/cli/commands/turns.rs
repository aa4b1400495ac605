//! Commands that queue, await and end turns.

use berth_actors::{
    model::{Decision, EventKind, Outcome, Result, SessionId, SessionState},
    session::{self, Interrupted, SessionView, Settle},
};
use clap::{Args, ValueEnum};

use crate::cli::{
    client::{self, Client, Retry},
    console::Console,
    ctrl_c::CtrlC,
    exit,
    feed::Feed,
    follow, input,
    route::Session,
    text,
};

/// Queue a turn and follow it
///
/// Wakes the session if it sleeps, and exits with the turn's code. Ctrl-C detaches and leaves the turn running.
#[derive(Args)]
#[command(after_help = "Examples:
  berth prompt scratch 'make test'
  berth prompt scratch --detach --key nightly-42 - < task.txt")]
pub struct Prompt {
    /// An id, a unique prefix of one, or a name
    session: String,
    /// What the agent should do, or - to read it from stdin
    text: String,
    /// A repeated key is the same turn, which makes running this again safe
    #[arg(long)]
    key: Option<String>,
    /// Print the turn's number and return once it is queued
    #[arg(short, long)]
    detach: bool,
}

impl Prompt {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let prompt = input::prompt(self.text, self.key)?;
        let SessionView { id, running_turn, installing, .. } = client.look_up(&self.session).await?;
        let ctrl_c =
            CtrlC::catch(console, format!("detached; `berth show {id}` shows whether the turn is queued"))?;
        let answer = client.ask(Session::from(&id).actor(), &prompt, Retry::ForAMinute).await?;
        if self.detach {
            console.answer(&answer, |accepted| format!("{}\n", accepted.turn))?;
            return Ok(exit::SUCCESS);
        }
        let accepted = answer.parse()?;
        if let Some(running) = running_turn.filter(|&running| running < accepted.turn) {
            console.note(format_args!("turn {} is queued; turn {running} is still running", accepted.turn));
        }
        if installing {
            console.note(format_args!("turn {} is queued; the install is still running", accepted.turn));
        }
        follow::turn(client, console, &ctrl_c, &id, accepted).await
    }
}

/// Wait until sessions have no turn running or queued
///
/// Exits with 0 only if the last turn of each completed. With --json, prints each session on a line.
#[derive(Args)]
#[command(after_help = "Example:
  berth wait frontend backend && echo 'both completed'")]
pub struct Wait {
    /// Ids, unique prefixes of them, or names
    #[arg(required = true, value_name = "SESSION")]
    sessions: Vec<String>,
}

impl Wait {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let mut ids = Vec::new();
        for selector in &self.sessions {
            ids.push(client.look_up(selector).await?.id);
        }
        let mut code = exit::SUCCESS;
        for (id, selector) in ids.iter().zip(&self.sessions) {
            let answer = at_rest(client, id).await?;
            let (completed, verdict) = verdict(&answer.parse()?);
            console.answer(&answer, |_| format!("{selector}: {}\n", text::one_line(&verdict)))?;
            if !completed {
                code = exit::FAILURE;
            }
        }
        Ok(code)
    }
}

fn current_turn(session: &SessionView) -> Option<u64> {
    session.running_turn.or(session.queued_turns.first().copied())
}

async fn at_rest(client: &Client, id: &SessionId) -> Result<client::Answer<SessionView>> {
    loop {
        let answer = client.ask(Session::from(id).actor(), &Settle {}, Retry::ForEver).await?;
        let session = answer.parse()?;
        if current_turn(&session).is_none() || session.state == SessionState::Failed {
            return Ok(answer);
        }
        let feed = Feed::new(client, id.into(), session.last_seq, true);
        feed.skip_to(|event| matches!(event, EventKind::TurnFinished { .. } | EventKind::Failed { .. }))
            .await?;
    }
}

fn verdict(session: &SessionView) -> (bool, String) {
    match session.last_turn {
        _ if session.state == SessionState::Failed => {
            (false, format!("the session failed: {}", session.problem.as_deref().unwrap_or_default()))
        }
        Some(turn) => (turn.outcome == Outcome::Completed, text::ending(turn, None)),
        None => (true, "no turns yet".into()),
    }
}

/// End a turn and everything that it started
///
/// Without --turn, a running install is ended instead. Returns once it has finished. Turns queued behind it still run.
#[derive(Args)]
#[command(after_help = "Examples:
  berth interrupt scratch
  berth interrupt scratch --turn 3")]
pub struct Interrupt {
    /// An id, a unique prefix of one, or a name
    session: String,
    /// The turn to end, or to take off the queue [default: the current one]
    #[arg(long, value_name = "N")]
    turn: Option<u64>,
}

impl Interrupt {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let view = client.look_up(&self.session).await?;
        let session = Session::from(&view.id);
        // Without a number, a repeat could end the next turn too.
        let turn = self.turn.or(current_turn(&view).filter(|_| !view.installing));
        let retry = if turn.is_some() { Retry::ForAMinute } else { Retry::IfUnseen };
        let answer = client.ask(session.actor(), &session::Interrupt { turn }, retry).await?;
        match (answer.parse()?, turn) {
            (Interrupted { turn: Some(ended), seq }, _) => {
                let feed = Feed::new(client, session.clone(), seq, true);
                feed.skip_to(|event| matches!(event, EventKind::TurnFinished { turn, .. } if *turn == ended))
                    .await?;
                client.send(session.actor(), &Settle {}).await?;
            }
            _ if console.json => {}
            (_, Some(turn)) => console.note(format_args!("turn {turn} is neither running nor queued")),
            (_, None) if view.installing => console.note("the install has ended"),
            (_, None) => console.note("no turn is running or queued"),
        }
        console.answer(&answer, |_| String::new())?;
        Ok(exit::SUCCESS)
    }
}

/// Settle an agent's request to use a tool
///
/// Agents ask when their profile has permissions = "ask". `berth show` lists the requests that wait.
#[derive(Args)]
#[command(after_help = "Example:
  berth answer scratch 1 allow")]
pub struct Answer {
    /// An id, a unique prefix of one, or a name
    session: String,
    /// The request's id
    id: String,
    decision: Verdict,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Verdict {
    Allow,
    Deny,
}

impl Answer {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let decision = if self.decision == Verdict::Allow { Decision::Allow } else { Decision::Deny };
        let (session, answer) = (Session::parse(&self.session)?, session::Answer { id: self.id, decision });
        console.answer(&client.ask(session.actor(), &answer, Retry::IfUnseen).await?, |_| String::new())?;
        Ok(exit::SUCCESS)
    }
}

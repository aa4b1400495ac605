//! Shows one turn as it runs.

use std::io::{self, IsTerminal};

use berth_actors::{
    model::{
        Activity, Code, Event, EventKind, FinishedInstall, FinishedTurn, Outcome, OutputStream, Result,
        SessionId, Usage,
    },
    session::{Accepted, AwaitInstall, SessionView, Settle},
};
use serde::Deserialize;

use super::{
    activity,
    client::{Answer, Client, Retry, decode},
    console::Console,
    ctrl_c::CtrlC,
    exit,
    feed::Feed,
    route::Session,
    text::{self, Stripper},
    transcript,
};

/// Follows the turn to its end, and gives the code to exit with.
pub async fn turn(
    client: &Client,
    console: Console,
    ctrl_c: &CtrlC,
    id: &SessionId,
    accepted: Accepted,
) -> Result<u8> {
    let Accepted { turn, seq } = accepted;
    ctrl_c.will_say(format!(
        "detached, and turn {turn} goes on; follow it with `berth events {id} --since {seq} --follow`, or end it \
         with `berth interrupt {id} --turn {turn}`"
    ));
    let mut feed = Feed::new(client, id.into(), seq, true);
    let mut screen = Screen::new(console, id);
    let mut started = false;
    while let Some(lines) = feed.next().await? {
        for line in lines.iter() {
            let Event { seq, kind, .. } = decode(line)?;
            started |= matches!(kind, EventKind::TurnStarted { turn: number, .. } if number == turn);
            let is_ours = match &kind {
                EventKind::Output { turn: number, .. } | EventKind::Activity { turn: number, .. } => {
                    *number == turn
                }
                EventKind::Gap { .. } => started,
                EventKind::FilesChanged { .. } => false,
                _ => decode::<OfTurn>(line)?.turn.is_none_or(|number| number == turn),
            };
            if !is_ours {
                continue;
            }
            screen.show(&kind, line)?;
            if let EventKind::TurnFinished { outcome, exit_code, .. } = kind {
                screen.end_line()?;
                ctrl_c.will_say(format!(
                    "detached; turn {turn} has ended, and `berth wait {id}` awaits its commit"
                ));
                // The turn's outcome stands, whatever becomes of this.
                let _ = aftermath(client, &mut screen, id, seq).await;
                return Ok(exit::of_turn(outcome, exit_code));
            }
        }
        screen.flush()?;
    }
    Err(Code::Internal.error("the transcript ended before the turn did"))
}

/// Shows the events after `since` on stderr until no install is running, and gives the session as it then is.
pub async fn install(
    client: &Client,
    console: Console,
    ctrl_c: &CtrlC,
    id: &SessionId,
    since: u64,
) -> Result<Answer<SessionView>> {
    ctrl_c.will_say(format!(
        "detached, and the install goes on; follow it with `berth events {id} --follow`, or end it with \
         `berth interrupt {id}`"
    ));
    let (session, mut screen, mut shown) = (Session::from(id), Screen::new(console, id), since);
    let mut show = |lines: Option<super::lines::Lines>| -> Result<u64> {
        for line in lines.iter().flat_map(|lines| lines.iter()) {
            let Event { seq, kind, .. } = decode(line)?;
            shown = seq;
            match kind {
                EventKind::Output { .. } | EventKind::Activity { .. } | EventKind::TurnFinished { .. } => {}
                _ if console.json => console.print_aside(text::json_line(&String::from_utf8_lossy(line))),
                _ => screen.show(&kind, line)?,
            }
        }
        Ok(shown)
    };
    let (mut feed, mut shown) = (Feed::new(client, session.clone(), since, true), since);
    let mut end = std::pin::pin!(client.ask(session.actor(), &AwaitInstall {}, Retry::ForEver));
    let ended = loop {
        tokio::select! {
            ended = &mut end => break ended?,
            lines = feed.next() => shown = show(lines?)?,
        }
    };
    let last_seq = ended.parse()?.last_seq;
    while shown < last_seq {
        shown = show(feed.next().await?)?;
    }
    Ok(ended)
}

pub fn install_verdict(id: &SessionId, end: &FinishedInstall) -> String {
    let advice = format!("; the session still works, and `berth install {id}` tries again");
    text::install_ending(end) + if end.worked() { "" } else { &advice }
}

/// Waits for the commit, push and command that follow a turn, and says what came of them.
async fn aftermath(client: &Client, screen: &mut Screen, id: &SessionId, finished_at: u64) -> Result<()> {
    let settled_at = client.send(Session::from(id).actor(), &Settle {}).await?.last_seq;
    let mut feed = Feed::new(client, id.into(), finished_at, false);
    while settled_at > finished_at
        && let Some(lines) = feed.next().await?
    {
        for line in lines.iter() {
            match decode::<Event>(line)?.kind {
                EventKind::TurnStarted { .. } => return Ok(()),
                event @ (EventKind::Committed { .. }
                | EventKind::Pushed { .. }
                | EventKind::Notice { .. }) => {
                    screen.note(&transcript::headline(&event))?;
                }
                _ => {}
            }
        }
    }
    Ok(())
}

/// Also fits the types of event that only a newer daemon knows.
#[derive(Deserialize)]
struct OfTurn {
    turn: Option<u64>,
}

struct Screen {
    console: Console,
    session: SessionId,
    usage: Usage,
    /// For stdout and for stderr, if it is a terminal.
    strippers: [Option<Stripper>; 2],
    unwritten: Vec<u8>,
    /// Whether the agent left a line open where Berth's next words will appear.
    mid_line: bool,
}

impl Screen {
    fn new(console: Console, session: &SessionId) -> Self {
        let terminals = [io::stdout().is_terminal(), io::stderr().is_terminal()];
        let strippers = terminals.map(|is_terminal| is_terminal.then(Stripper::default));
        Self {
            console,
            session: session.clone(),
            usage: Usage::default(),
            strippers,
            unwritten: Vec::new(),
            mid_line: false,
        }
    }

    fn show(&mut self, event: &EventKind, json: &[u8]) -> Result<()> {
        if self.console.json {
            text::push_json_line(&mut self.unwritten, json);
            return Ok(());
        }
        match *event {
            EventKind::Output { stream, ref text, .. } => self.output(stream, text),
            EventKind::InstallStarted { .. } => self.note(&transcript::headline(event)),
            EventKind::InstallOutput { ref text, .. } => self.output(OutputStream::Stderr, text),
            EventKind::InstallFinished(ref end) => {
                // An escape that the install left open must not swallow what the turn prints.
                self.strippers[1] = self.strippers[1].take().map(|_| Stripper::default());
                self.note(&install_verdict(&self.session, end))
            }
            EventKind::Activity { ref activity, .. } => self.activity(activity),
            EventKind::TurnFinished { turn, outcome, exit_code, ref reason } => {
                if self.usage != Usage::default() {
                    self.note(&activity::spending(&self.usage))?;
                }
                if outcome == Outcome::Completed {
                    return Ok(());
                }
                self.note(&text::ending(FinishedTurn { turn, outcome, exit_code }, reason.as_deref()))
            }
            EventKind::Gap { .. }
            | EventKind::NetworkRefused { .. }
            | EventKind::Notice { .. }
            | EventKind::Failed { .. } => self.note(&transcript::headline(event)),
            _ => Ok(()),
        }
    }

    fn output(&mut self, stream: OutputStream, text: &str) -> Result<()> {
        let is_stderr = stream == OutputStream::Stderr;
        let stripped = self.strippers[usize::from(is_stderr)].as_mut().map(|stripper| stripper.strip(text));
        let text = stripped.as_deref().unwrap_or(text);
        if !text.is_empty() && (is_stderr || self.strippers.iter().all(Option::is_some)) {
            self.mid_line = !text.ends_with('\n');
        }
        if is_stderr {
            self.flush()?;
            self.console.print_aside(text);
        } else {
            self.unwritten.extend_from_slice(text.as_bytes());
        }
        Ok(())
    }

    /// On stderr, so that stdout has the agent's own words and nothing else.
    fn activity(&mut self, activity: &Activity) -> Result<()> {
        if let Activity::Usage(usage) = activity {
            self.usage += *usage;
        } else if let lines = activity::lines(activity)
            && !lines.is_empty()
        {
            self.make_way()?;
            self.console.print_aside(lines);
        }
        match activity {
            Activity::PermissionRequested { id, .. } => self
                .note(&format!("settle it with `berth answer {} {id:.20} allow`, or `deny`", self.session)),
            _ => Ok(()),
        }
    }

    fn note(&mut self, note: &str) -> Result<()> {
        self.make_way()?;
        self.console.note(note.strip_prefix(transcript::NOTICE).unwrap_or(note));
        Ok(())
    }

    fn make_way(&mut self) -> Result<()> {
        self.flush()?;
        if std::mem::take(&mut self.mid_line) {
            self.console.print_aside("\n");
        }
        Ok(())
    }

    /// Only on a terminal, since anywhere else the agent's output must stay as it is.
    fn end_line(&mut self) -> Result<()> {
        self.flush()?;
        if self.strippers[1].is_some() && std::mem::take(&mut self.mid_line) {
            self.console.print_aside("\n");
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        self.console.print(&self.unwritten)?;
        self.unwritten.clear();
        Ok(())
    }
}

//! What `berth top` shows, and what its keys mean.

use std::collections::HashMap;

use berth_actors::{
    enforcer::{Basis, EnforcerView, Level},
    model::{SessionId, SessionState},
    pool::{PoolView, Stage},
    runtime::{RunState, Vitals},
    session::SessionView,
    size::Size,
};

use super::Snapshot;
use crate::cli::{table, text};

const BAR: usize = 20;
const HEADING: [&str; 6] = ["ACTOR", "STATE", "RESTARTS", "MAILBOX", "MEMORY", "NOTE"];
const SILENT: &str = "no answer";

#[derive(Clone, Copy, PartialEq)]
enum Tone {
    Plain,
    Heading,
    Warning,
    Alarm,
}

type Line = (Tone, String);

pub struct Frame {
    /// These stay in view, and end with the table's heading.
    head: Vec<Line>,
    rows: Vec<Line>,
    is_stale: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Key {
    Quit,
    Lines(isize),
    Pages(isize),
}

const KEYS: &[(&[&str], Key)] = &[
    (&["q", "\x03", "\x04"], Key::Quit),
    (&["k", "\x1b[A", "\x1bOA"], Key::Lines(-1)),
    (&["j", "\x1b[B", "\x1bOB"], Key::Lines(1)),
    (&["\x1b[5~"], Key::Pages(-1)),
    (&[" ", "\x1b[6~"], Key::Pages(1)),
    (&["g", "\x1b[H", "\x1bOH", "\x1b[1~"], Key::Lines(isize::MIN)),
    (&["G", "\x1b[F", "\x1bOF", "\x1b[4~"], Key::Lines(isize::MAX)),
];

pub fn keys(typed: &[u8]) -> impl Iterator<Item = Key> {
    (0..typed.len()).filter_map(move |at| {
        let is_next = |spelling: &&str| typed[at..].starts_with(spelling.as_bytes());
        KEYS.iter().find(|(spellings, _)| spellings.iter().any(is_next)).map(|&(_, key)| key)
    })
}

impl Frame {
    pub(super) fn of(Snapshot { actors, sessions, memory, pool }: &Snapshot) -> Self {
        let summary = [
            ("Sessions", sessions.as_deref().map(|sessions| (Tone::Plain, census(sessions)))),
            ("Memory", memory.as_ref().map(gauge)),
            ("Pool", pool.as_ref().map(standbys)),
        ];
        let summary = summary.map(|(title, line)| {
            let (tone, line) = line.unwrap_or((Tone::Alarm, SILENT.into()));
            (tone, text::one_line(&format!("{title:10}{line}")))
        });

        let by_id: HashMap<_, _> = sessions.iter().flatten().map(|it| (it.id.as_str(), it)).collect();
        let cells = actors.iter().map(|actor| row(actor, &by_id, memory.as_ref()));
        let table = table::with_heading(HEADING, cells);
        let mut lines = table.lines().map(String::from);
        let heading = (Tone::Heading, lines.next().unwrap_or_default());
        let head = summary.into_iter().chain([(Tone::Plain, String::new()), heading]).collect();
        Self { head, rows: actors.iter().map(tone).zip(lines).collect(), is_stale: false }
    }

    pub fn mark_stale(&mut self) {
        self.is_stale = true;
    }

    pub fn plain(&self) -> String {
        self.head.iter().chain(&self.rows).map(|(_, line)| format!("{line}\n")).collect()
    }

    /// How many actors fit on a screen of this height.
    pub fn room(&self, height: usize) -> usize {
        height.saturating_sub(self.head.len() + 1)
    }

    /// Overwrites the screen line by line, since clearing it would flicker.
    pub fn draw(&self, first_row: &mut usize, height: usize, width: usize, has_colour: bool) -> String {
        let room = self.room(height);
        *first_row = self.rows.len().saturating_sub(room).min(*first_row);
        let (first, last) = (*first_row + 1, self.rows.len().min(*first_row + room));
        let foot = if self.is_stale {
            (Tone::Alarm, "The daemon doesn't answer; this is the last that it said. q quits.".into())
        } else {
            (Tone::Plain, format!("Actors {first} to {last} of {}. Arrows scroll, q quits.", self.rows.len()))
        };
        let blank = (Tone::Plain, String::new());
        let rows = self.rows[*first_row..].iter().chain(std::iter::repeat(&blank));
        let lines = self.head.iter().chain(rows).take(height.saturating_sub(1)).chain([&foot]);
        let painted = lines.zip(1..).map(|((tone, line), place)| {
            let style = match tone {
                Tone::Heading => "7",
                Tone::Warning if has_colour => "33",
                Tone::Alarm if has_colour => "1;31",
                _ => "0",
            };
            format!("\x1b[{place}H\x1b[{style}m{line:width$.width$}\x1b[m")
        });
        painted.collect()
    }
}

fn census(sessions: &[SessionView]) -> String {
    use SessionState::*;
    let counts = [Busy, Idle, Starting, Asleep, Failed].map(|state| {
        format!("{} {}", sessions.iter().filter(|session| session.state == state).count(), text::word(state))
    });
    counts.join(", ")
}

fn gauge(view: &EnforcerView) -> Line {
    let Some(usage) = view.usage else {
        return (Tone::Warning, view.problem.clone().unwrap_or("not measured yet".into()));
    };
    let share = usage.used as f64 / usage.capacity as f64;
    let bar = "#".repeat(BAR.min((share * BAR as f64).round() as usize));
    let whose = if usage.basis == Basis::Budget { "budget" } else { "host" };
    let (tone, level) = match usage.level {
        _ if view.refusing.is_some() => (Tone::Alarm, ", refusing sessions"),
        Level::Over => (Tone::Alarm, ", reclaiming"),
        Level::Warning => (Tone::Warning, ", near the line"),
        Level::Normal => (Tone::Plain, ""),
    };
    (tone, format!("[{bar:.<BAR$}] {} of the {whose}'s {}{level}", Size(usage.used), Size(usage.capacity)))
}

fn standbys(pool: &PoolView) -> Line {
    let count = |stages: &[Stage]| pool.standbys.iter().filter(|it| stages.contains(&it.stage)).count();
    let (ready, warming) = (count(&[Stage::Ready]), count(&[Stage::Starting, Stage::Installing]));
    let wanted: usize = pool.kinds.iter().map(|kind| kind.warm).sum();
    let line = format!(
        "{ready} of {wanted} ready, {warming} warming; opens: {} warm, {} cold",
        pool.hits, pool.misses
    );
    match pool.kinds.iter().find_map(|kind| kind.problem.as_ref()) {
        Some(problem) => (Tone::Warning, format!("{line}; {problem}")),
        None => (Tone::Plain, line),
    }
}

fn row(actor: &Vitals, sessions: &HashMap<&str, &SessionView>, memory: Option<&EnforcerView>) -> [String; 6] {
    let parts: Vec<_> = actor.path.split('/').filter(|part| !part.is_empty()).collect();
    let share = |id: &str| memory?.sessions.get(&id.parse::<SessionId>().ok()?);
    let (bytes, session) = match parts[..] {
        ["sessions" | "pool", id] => (share(id).and_then(|share| share.agent), sessions.get(id)),
        ["sessions", id, "stack"] => (share(id).and_then(|share| share.stack), None),
        _ => (None, None),
    };
    let about = session.map(|session| match &session.name {
        Some(name) => format!("{name} is {}", text::word(session.state)),
        None => text::word(session.state),
    });
    let notes = [about, session.and_then(|session| session.problem.clone()), actor.last_failure.clone()];
    // A viewer is a child of its session, and `viewers` is no actor.
    let name = match parts[..] {
        [] => "/".into(),
        [.., group @ ("viewers" | "orphans"), name] => {
            format!("{}{group}/{name}", "  ".repeat(parts.len() - 1))
        }
        [.., name] => format!("{}{name:.28}", "  ".repeat(parts.len())),
    };
    [
        name,
        text::word(actor.state),
        actor.restarts.to_string(),
        actor.mailbox.to_string(),
        table::or_dash(bytes.map(Size)),
        notes.into_iter().flatten().collect::<Vec<_>>().join("; "),
    ]
}

fn tone(actor: &Vitals) -> Tone {
    match actor.state {
        RunState::Restarting => Tone::Alarm,
        _ if actor.restarts > 0 || actor.mailbox >= 10 => Tone::Warning,
        _ => Tone::Plain,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_fits_any_screen_and_no_actors_words_act_on_it() {
        let actor = |number| Vitals {
            path: format!("/actor-{number}"),
            kind: "probe".into(),
            state: RunState::Restarting,
            restarts: 1,
            mailbox: 0,
            last_failure: Some("é\x1b]0;title\x07\n".into()),
        };
        let actors = (0..50).map(actor).collect();
        let frame = Frame::of(&Snapshot { actors, sessions: None, memory: None, pool: None });
        for (height, width) in [(1, 1), (6, 30), (24, 80), (200, 300)] {
            let mut first_row = usize::MAX;
            let drawn = frame.draw(&mut first_row, height, width, false);
            assert!(!drawn.contains(['\n', '\x07']) && !drawn.contains("31m"));
            assert_eq!(text::Stripper::default().strip(&drawn).chars().count(), height * width);
            assert_eq!(drawn.contains("actor-49"), height > 6);
        }
    }

    #[test]
    fn keys_that_arrive_together_all_count() {
        let typed: Vec<_> = keys(b"j\x1b[A\x1b[6~xq").collect();
        assert_eq!(typed, [Key::Lines(1), Key::Lines(-1), Key::Pages(1), Key::Quit]);
    }
}

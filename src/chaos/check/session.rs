//! One session's life, held against what was asked of it and which of its containers were targets.

use std::collections::{BTreeMap, HashMap};

use berth_actors::model::{Event, EventKind, Outcome, SessionId};

use super::{Property, Violation};
use crate::chaos::script::Script;

/// How the transcript begins to tell of a death, as opposed to a stop that Berth chose.
const DEATH: &str = "the container ";
const RECLAIM: &str = "memory was short";
const CRASH_LOOP: &str = "its actors kept crashing";

/// The containers that were killed, or whose worker was.
#[derive(Debug, Default)]
pub struct Targets(HashMap<SessionId, Vec<String>>);

/// A prompt that was acknowledged.
#[derive(Debug, Clone)]
pub struct Sent {
    pub script: Script,
    pub turn: u64,
    /// Whether its user asked for that.
    pub interrupted: bool,
}

#[derive(Debug, Clone)]
pub struct Account {
    pub id: SessionId,
    pub sent: Vec<Sent>,
    /// What a follower got as it happened.
    pub seen: Vec<Event>,
    /// As read at the end.
    pub transcript: Vec<Event>,
    /// A script's key for each time that it ran.
    pub home_marks: Vec<String>,
    /// The same, if the workspace is managed.
    pub workspace_marks: Option<Vec<String>>,
}

/// All that the transcript says of one turn.
#[derive(Default)]
struct Turn<'a> {
    queued: usize,
    starts: usize,
    container: Option<&'a str>,
    self_woken: bool,
    /// The turn that started next in the same container.
    successor: Option<u64>,
    output: String,
    has_stray_output: bool,
    ends: Vec<(Outcome, &'a str)>,
    commits: usize,
}

impl Targets {
    pub fn add(&mut self, session: SessionId, container: String) {
        self.0.entry(session).or_default().push(container);
    }

    pub fn of(&self, session: &SessionId) -> &[String] {
        self.0.get(session).map_or(&[], Vec::as_slice)
    }
}

impl Account {
    pub fn reclaims(&self) -> u64 {
        let is_reclaim =
            |event: &&Event| matches!(&event.kind, EventKind::Asleep { reason } if reason.contains(RECLAIM));
        self.transcript.iter().filter(is_reclaim).count() as u64
    }
}

struct Audit<'a> {
    account: &'a Account,
    targets: &'a [String],
    has_failed: bool,
    found: Vec<Violation>,
}

pub fn session(account: &Account, targets: &Targets) -> Vec<Violation> {
    let mut audit = Audit { account, targets: targets.of(&account.id), has_failed: false, found: Vec::new() };
    audit.numbering();
    let mut turns = audit.read_transcript();
    for sent in &account.sent {
        let turn = turns.remove(&sent.turn).unwrap_or_default();
        audit.prompted(sent, &turn);
        if sent.script.wakes_later && matches!(turn.ends[..], [(Outcome::Completed, _)]) {
            let woken = turn.successor.filter(|next| turns.get(next).is_some_and(|next| next.self_woken));
            audit.follow_up(sent, &turn, woken.and_then(|next| turns.remove(&next)));
        }
    }
    for number in turns.keys() {
        audit.flag(Property::Turns, format!("there is a turn {number} that nobody asked for"));
    }
    audit.found
}

impl<'a> Audit<'a> {
    fn flag(&mut self, property: Property, detail: String) {
        self.found.push(property.broken(Some(&self.account.id), detail));
    }

    fn was_target(&self, container: Option<&str>) -> bool {
        self.targets.iter().any(|target| Some(target.as_str()) == container)
    }

    fn numbering(&mut self) {
        let Account { seen, transcript, .. } = self.account;
        if let Some((place, event)) = (1..).zip(transcript).find(|(place, event)| event.seq != *place) {
            self.flag(Property::Output, format!("event {place} has the number {}", event.seq));
        }
        if !transcript.starts_with(seen) {
            let same = seen.iter().zip(transcript).take_while(|(seen, stored)| seen == stored).count();
            self.flag(Property::Output, format!("a follower and the transcript differ after event {same}"));
        }
    }

    fn read_transcript(&mut self) -> BTreeMap<u64, Turn<'a>> {
        let mut turns = BTreeMap::<u64, Turn>::new();
        let (mut container, mut latest, mut latest_prompted) = (None, None, 0);
        for Event { seq, kind, .. } in &self.account.transcript {
            match kind {
                EventKind::ContainerStarted { container: id } => {
                    (container, latest) = (Some(id.as_str()), None)
                }
                EventKind::PromptQueued { turn, .. } => turns.entry(*turn).or_default().queued += 1,
                &EventKind::TurnStarted { turn: number, self_woken } => {
                    if let Some(earlier) = latest.replace(number) {
                        turns.entry(earlier).or_default().successor = Some(number);
                    }
                    if !self_woken && std::mem::replace(&mut latest_prompted, number) > number {
                        self.flag(Property::Turns, format!("turn {number} started after a later one"));
                    }
                    let turn = turns.entry(number).or_default();
                    (turn.starts, turn.container, turn.self_woken) = (turn.starts + 1, container, self_woken);
                }
                EventKind::Output { turn, text, .. } => {
                    let turn = turns.entry(*turn).or_default();
                    turn.has_stray_output |= turn.starts == 0 || !turn.ends.is_empty();
                    turn.output += text;
                }
                EventKind::TurnFinished { turn, outcome, reason, .. } => {
                    let end = (*outcome, reason.as_deref().unwrap_or("no reason is given"));
                    turns.entry(*turn).or_default().ends.push(end);
                }
                EventKind::Committed { turn: Some(turn), .. } => turns.entry(*turn).or_default().commits += 1,
                EventKind::Gap { reason } => {
                    self.flag(Property::Output, format!("event {seq} is a gap: {reason:?}"))
                }
                EventKind::Asleep { reason } if reason.starts_with(DEATH) && !self.was_target(container) => {
                    self.flag(Property::Containers, format!("with no fault aimed at it, {reason}"));
                }
                // A start is tried only so often, and a fault may have hit the last try.
                EventKind::Failed { reason } => {
                    self.has_failed = true;
                    if self.targets.is_empty() || reason.starts_with(CRASH_LOOP) {
                        self.flag(Property::Recovery, format!("it failed: {reason}"));
                    }
                }
                _ => {}
            }
        }
        turns
    }

    fn prompted(&mut self, sent: &Sent, turn: &Turn) {
        let Sent { script: Script { key, .. }, turn: number, .. } = sent;
        let Turn { queued, starts, .. } = *turn;
        let ([(outcome, reason)], 1, 0..=1) = (&turn.ends[..], queued, starts) else {
            let ends = turn.ends.len();
            let counts = format!("was queued {queued}, started {starts} and finished {ends} times");
            return self.flag(Property::Turns, format!("turn {number} {counts}"));
        };
        let is_excused = match outcome {
            Outcome::Completed => true,
            Outcome::Interrupted => sent.interrupted || self.was_target(turn.container),
            Outcome::Failed => starts == 0 && self.has_failed,
        };
        if !is_excused {
            let is_sleep =
                |event: &Event| matches!(&event.kind, EventKind::Asleep { reason: why } if why == reason);
            let was_stopped = !reason.starts_with(DEATH) && self.account.transcript.iter().any(is_sleep);
            let property = if was_stopped { Property::Busy } else { Property::Turns };
            self.flag(property, format!("turn {number} is {outcome:?} with no fault aimed at it: {reason}"));
        }

        let is_complete = *outcome == Outcome::Completed;
        let may_run = usize::from(is_complete)..=starts;
        let runs = |marks: &[String]| marks.iter().filter(|mark| *mark == key).count();
        let in_home = runs(&self.account.home_marks);
        if !may_run.contains(&in_home) {
            self.flag(Property::Turns, format!("turn {number} is {outcome:?}, and left {in_home} marks"));
        }
        if let Some(marks) = self.account.workspace_marks.as_deref().map(runs)
            && !may_run.contains(&marks)
        {
            self.flag(Property::Work, format!("the workspace has {marks} marks of turn {number}"));
        }
        if turn.commits > 1 {
            self.flag(Property::Work, format!("turn {number} was committed {} times", turn.commits));
        }
        let is_owed = is_complete && self.account.workspace_marks.is_some();
        if is_owed && turn.commits == 0 && !self.explains_no_commit(*number) {
            self.flag(Property::Work, format!("turn {number} was not committed, and nothing says why"));
        }
        self.output(&format!("turn {number}"), turn, &sent.script.output());
    }

    fn explains_no_commit(&self, turn: u64) -> bool {
        let excuse = format!("the work of turn {turn} was not committed");
        let explains =
            |event: &Event| matches!(&event.kind, EventKind::Notice { text } if text.starts_with(&excuse));
        self.account.transcript.iter().any(explains)
    }

    /// The turn that the agent begins when the background task of `parent` ends.
    fn follow_up(&mut self, sent: &Sent, parent: &Turn, woken: Option<Turn>) {
        let name = format!("the turn that follows turn {} by itself", sent.turn);
        let is_whole =
            |woken: &Turn| woken.starts == 1 && matches!(woken.ends[..], [(Outcome::Completed, _)]);
        if !woken.as_ref().is_some_and(is_whole) && !self.was_target(parent.container) {
            self.flag(Property::Busy, format!("{name} did not complete"));
        }
        if let Some(woken) = woken {
            self.output(&name, &woken, &sent.script.later_output());
        }
    }

    /// A turn that was cut short has printed the beginning of it.
    fn output(&mut self, name: &str, turn: &Turn, expected: &str) {
        let is_complete = matches!(turn.ends[..], [(Outcome::Completed, _)]);
        if !expected.starts_with(&turn.output) || (is_complete && turn.output != expected) {
            let lines = turn.output.lines().zip(expected.lines());
            let right = lines.take_while(|(stored, expected)| stored == expected).count();
            let next = turn.output.lines().nth(right).map_or("nothing".into(), |line| format!("{line:.80?}"));
            self.flag(Property::Output, format!("after {right} right lines, {name} has {next}"));
        }
        if turn.has_stray_output {
            self.flag(Property::Output, format!("{name} has output before its start or after its end"));
        }
    }
}

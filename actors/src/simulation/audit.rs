//! Compares what users were told with what the fake world saw happen.

use super::world::State;
use crate::{
    clock,
    model::{After, Event, EventKind, Outcome, Phase, SessionId, SessionRecord, StopCause},
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Property {
    Turns,
    Output,
    Busy,
    Work,
    Agreement,
    Leaks,
    Recovery,
}

pub type Violation = (Property, String);
type Verdict = Result<(), Violation>;

fn require(holds: bool, property: Property, otherwise: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err((property, otherwise())) }
}

/// What a transcript says of one turn.
#[derive(Debug, Default)]
struct Account {
    starts: usize,
    output: String,
    outcomes: Vec<Outcome>,
    commits: usize,
    has_output_out_of_place: bool,
    /// Whether the session failed at or after its end.
    precedes_failure: bool,
}

impl Account {
    fn of(wanted: u64, transcript: &[Event]) -> Self {
        let mut account = Self::default();
        for event in transcript {
            match &event.kind {
                EventKind::TurnStarted { turn, .. } if *turn == wanted => account.starts += 1,
                EventKind::Output { turn, text, .. } if *turn == wanted => {
                    account.has_output_out_of_place |= account.starts == 0 || !account.outcomes.is_empty();
                    account.output += text;
                }
                EventKind::TurnFinished { turn, outcome, .. } if *turn == wanted => {
                    account.outcomes.push(*outcome)
                }
                EventKind::Committed { turn, .. } if *turn == Some(wanted) => account.commits += 1,
                EventKind::Failed { .. } => account.precedes_failure |= !account.outcomes.is_empty(),
                _ => {}
            }
        }
        account
    }
}

impl State {
    /// The daemon is about to end this session's container.
    pub fn audit_stop(&mut self, id: &SessionId) {
        let Some(worker) = self.containers.get(id).and_then(|container| container.worker.as_ref()) else {
            return;
        };
        let (record, has_task) = (self.tables.record(id), clock::now() < worker.task_ends);
        let (is_forced, is_reclaim) = match record.map(|record| &record.phase) {
            Some(Phase::Stopping { then: After::Start, .. }) => (self.wishes.restarted.contains(id), false),
            Some(Phase::Stopping { then: After::Remove { discard: true }, .. }) => {
                (self.wishes.discarded.contains(id), false)
            }
            Some(Phase::Stopping { cause: StopCause::Asked { reason }, .. }) => {
                (false, reason.starts_with("it was idle"))
            }
            _ => (false, false),
        };
        if worker.turn.is_some() && !is_forced {
            self.violate(Property::Busy, format_args!("{id} lost its container in the middle of a turn"));
        } else if is_reclaim && has_task {
            self.violate(Property::Busy, format_args!("{id} was reclaimed with a background task"));
        } else if is_reclaim {
            self.reach("a reclaim");
        }
    }

    /// For when everything has come to rest.
    pub fn audit(&mut self) {
        let mut verdicts = Vec::new();
        for id in self.wishes.opened.values() {
            let is_accounted_for = self.tables.record(id).is_some() || self.wishes.removed.contains(id);
            verdicts.push(require(is_accounted_for, Property::Work, || format!("{id} is gone unasked")));
        }
        for (id, key, accepted) in &self.wishes.acknowledged {
            let is_stored = self.tables.turns.get(&(id.clone(), key.clone())) == Some(accepted);
            verdicts.push(require(is_stored, Property::Turns, || format!("{key} was acknowledged and lost")));
        }
        verdicts.extend(self.tables.turns.iter().map(|((id, key), it)| self.audit_turn(id, key, it.turn)));
        verdicts.extend(self.tables.transcripts.iter().map(|(id, events)| audit_transcript(id, events)));
        for (property, complaint) in verdicts.into_iter().filter_map(Result::err) {
            self.violate(property, complaint);
        }

        let outcomes = self.runs.values().map(|run| format!("a turn that ended with {:?}", run.outcome));
        self.reached.extend(outcomes);
        for event in self.tables.transcripts.values().flatten() {
            self.reached.extend(match event.kind {
                EventKind::Unarchived => Some("an unarchive".to_owned()),
                EventKind::Failed { .. } => Some("a failed session".to_owned()),
                _ => None,
            });
        }
    }

    fn audit_turn(&self, id: &SessionId, key: &str, turn: u64) -> Verdict {
        let record = self.tables.record(id);
        // Its user gave up all that it had, or its record no longer follows its turns.
        if record.map_or(self.wishes.discarded.contains(id), |record| record.crash_loop.is_some()) {
            return Ok(());
        }
        let account = Account::of(turn, &self.tables.transcripts[id]);
        let run = self.runs.get(key);
        let was_interrupted = self.wishes.interrupted.contains(&(id.clone(), turn));
        let is_outcome_true = match (run.map(|run| run.outcome), &account.outcomes[..]) {
            (Some(Some(Outcome::Completed)), [Outcome::Completed]) => true,
            // Its container ended: by a fault, or by a stop that was audited then.
            (Some(None), [Outcome::Interrupted]) => true,
            (None | Some(Some(Outcome::Interrupted)), [Outcome::Interrupted]) => was_interrupted,
            (None, [Outcome::Failed]) => account.precedes_failure,
            _ => false,
        };
        let (did, printed) = run.map_or((None, ""), |run| (Some(run.outcome), run.output.as_str()));
        let complaint =
            || format!("{key} of {id} ran to {did:?} and printed {printed:?}, but shows as {account:?}");
        let is_told_once = account.starts == usize::from(run.is_some()) && account.commits <= account.starts;
        require(is_outcome_true && is_told_once, Property::Turns, complaint)?;
        require(account.output == printed && !account.has_output_out_of_place, Property::Output, complaint)?;

        let files = match record.map(|record| &record.phase) {
            Some(Phase::Archived) => self.homes.get(id).and_then(|home| home.archive.as_ref()),
            _ => self.workspaces.get(id),
        };
        let is_kept = run.is_none() || files.is_some_and(|files| files.iter().any(|file| file == key));
        require(is_kept, Property::Work, || format!("what {key} wrote in {id} is gone"))
    }

    /// The first thing that is unfinished, or on which records, containers and directories differ.
    pub fn disagreement(&self) -> Option<String> {
        let mut owners = self.containers.keys().chain(self.homes.keys()).chain(self.workspaces.keys());
        if let Some(id) = owners.find(|id| self.tables.record(id).is_none()) {
            return Some(format!("{id} has a container or a directory, and no record"));
        }
        let mut records = self.tables.records.iter().filter(|record| record.crash_loop.is_none());
        records.find_map(|record| Some(format!("{} {}: {record:?}", record.id, self.fault_with(record)?)))
    }

    fn fault_with(&self, record: &SessionRecord) -> Option<&'static str> {
        let (container, home) = (self.containers.get(&record.id), self.homes.get(&record.id));
        let recorded = record.container().map(|container| (&container.id, true));
        let found = container.map(|container| (&container.sighting.id, container.worker.is_some()));
        let spools: Vec<_> = home.into_iter().flat_map(|home| home.spools.keys().copied()).collect();
        let is_idle = matches!(record.phase, Phase::Awake { .. })
            && record.pending.is_empty()
            && record.post_turns.is_empty();
        let (is_archived, has_files) =
            (record.phase == Phase::Archived, self.workspaces.contains_key(&record.id));
        let faults = [
            (record.is_live() && !is_idle, "has not come to rest"),
            (record.recovered, "was taken for a session that the database had lost"),
            (recorded != found, "has another container than its record says"),
            (
                spools != recorded.map(|_| record.generation).as_slice(),
                "has another spool than its container's",
            ),
            (!is_archived && !has_files, "has lost its workspace"),
            // After a release that failed, an archived session still holds its lease.
            (record.lease.is_released() && has_files, "has a workspace that it released"),
            (is_archived != home.is_some_and(|home| home.archive.is_some()), "is wrong about its archive"),
        ];
        faults.into_iter().find_map(|(applies, fault)| applies.then_some(fault))
    }

    /// For when every session has been removed.
    pub fn leftover_of_sessions(&self) -> Option<String> {
        let actor = self.book.tree().into_iter().find(|actor| actor.path.starts_with("/sessions/"));
        actor.map(|actor| format!("{} is still there", actor.path)).or_else(|| self.disagreement())
    }

    /// For when the daemon has been stopped too.
    pub fn leftover_of_the_daemon(&self) -> Option<String> {
        let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
        let left = [
            ("records", self.tables.records.len()),
            ("containers", self.containers.len()),
            ("directories", self.homes.len() + self.workspaces.len()),
            ("tasks", tasks),
        ];
        left.iter().any(|&(_, count)| count > 0).then(|| format!("these are left: {left:?}"))
    }
}

fn audit_transcript(id: &SessionId, events: &[Event]) -> Verdict {
    let is_numbered = events.iter().zip(1..).all(|(event, seq): (_, u64)| event.seq == seq);
    let has_gap = events.iter().any(|event| matches!(event.kind, EventKind::Gap { .. }));
    require(is_numbered && !has_gap, Property::Output, || format!("the transcript of {id} has a hole"))?;
    let starts = events.iter().filter_map(|event| match event.kind {
        EventKind::TurnStarted { turn, .. } => Some(turn),
        _ => None,
    });
    require(starts.is_sorted(), Property::Turns, || format!("the turns of {id} ran out of order"))
}

//! The session's pure parts: how its record changes, and which step follows.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::{
    Change, Draft,
    machine::{Memory, Response, Step, after_failed_start, is_behind, next_step, respond},
};
use crate::{
    model::*,
    protocol::{WorkerEvent, WorkerEventKind},
};

pub fn record() -> SessionRecord {
    let id = SessionId::from_random(7);
    let spec = SessionSpec {
        agent: Some("shell".into()),
        image: "host".into(),
        profile: "default".into(),
        user: User::ROOT,
    };
    SessionRecord::new(id.clone(), spec, Lease::new(id, LeaseSource::Empty), Timestamp::UNIX_EPOCH)
}

pub fn awake() -> SessionRecord {
    Story::awake().record
}

/// A record and its transcript, changed as the store would change them.
struct Story {
    record: SessionRecord,
    transcript: Vec<Event>,
    now: Timestamp,
}

impl Story {
    fn awake() -> Self {
        let mut story = Self { record: record(), transcript: Vec::new(), now: Timestamp::UNIX_EPOCH };
        story.apply(Change::LeaseAcquired);
        story.start();
        story
    }

    fn edit<T>(&mut self, change: impl FnOnce(&mut Draft) -> Result<T>) -> Result<T> {
        let mut draft = Draft::new(self.record.clone(), self.now);
        let value = change(&mut draft)?;
        if let Some((record, events)) = draft.differing_from(&self.record) {
            self.record = record;
            self.transcript.extend(events);
        }
        Ok(value)
    }

    /// Always twice, as a caller that rides through a restart of the store might.
    fn apply(&mut self, change: Change) {
        self.edit(|draft| draft.apply(change.clone())).unwrap();
        let once = self.record.clone();
        self.edit(|draft| draft.apply(change.clone())).unwrap();
        assert_eq!(self.record, once, "{change:?} did more the second time");
    }

    fn prompt(&mut self, key: &str) -> Result<u64> {
        self.edit(|draft| draft.enqueue(key, "text")).map(|accepted| accepted.turn)
    }

    fn start(&mut self) {
        self.apply(Change::Wake);
        let generation = self.record.generation;
        let container =
            RunningContainer { id: ContainerId(format!("c{generation}")), image: ImageId("i".into()) };
        self.apply(Change::Started { generation, container });
    }

    fn hear(&mut self, first_seq: u64, kinds: impl IntoIterator<Item = WorkerEventKind>) {
        let events =
            (first_seq..).zip(kinds).map(|(seq, kind)| WorkerEvent { seq, time: self.now, kind }).collect();
        self.apply(Change::Events { generation: self.record.generation, events: Arc::new(events) });
    }

    fn stop(&mut self, cause: StopCause, then: After) {
        self.apply(Change::Stop { generation: self.record.generation, cause, then });
    }

    fn tear_down(&mut self, intact: bool) {
        let generation = self.record.generation;
        self.apply(Change::Drained { generation, intact });
        self.apply(Change::Stopped { generation });
    }

    fn die(&mut self) {
        self.stop(killed(), After::Sleep);
        self.tear_down(true);
    }

    /// The next step after any commit that is owed.
    fn step(&mut self) -> Option<Step> {
        while let Some(Step::PostTurn(done)) = next_step(&self.record, &Memory::default()) {
            self.apply(Change::PostTurn { done, event: None, next: None });
        }
        next_step(&self.record, &Memory::default())
    }

    fn endings(&self) -> Vec<(u64, Outcome, Option<i32>)> {
        let ending = |event: &Event| match event.kind {
            EventKind::TurnFinished { turn, outcome, exit_code, .. } => Some((turn, outcome, exit_code)),
            _ => None,
        };
        self.transcript.iter().filter_map(ending).collect()
    }

    fn output(&self) -> String {
        let text = |event: &Event| match &event.kind {
            EventKind::Output { turn, text, .. } => Some(format!("{turn}:{text} ")),
            EventKind::Gap { .. } => Some("gap ".into()),
            _ => None,
        };
        self.transcript.iter().filter_map(text).collect()
    }
}

fn killed() -> StopCause {
    StopCause::Died { exit: Exit::Code { code: 137, out_of_memory: false } }
}

fn asked() -> StopCause {
    StopCause::Asked { reason: "asked".into() }
}

fn started(key: &str, turn: Option<u64>) -> WorkerEventKind {
    WorkerEventKind::TurnStarted { key: key.into(), turn }
}

fn said(text: &str) -> WorkerEventKind {
    WorkerEventKind::Output { turn: None, stream: OutputStream::Stdout, text: text.into() }
}

fn finished(key: &str) -> WorkerEventKind {
    WorkerEventKind::TurnFinished {
        key: key.into(),
        outcome: Outcome::Completed,
        exit_code: Some(0),
        reason: None,
    }
}

#[test]
fn replayed_events_are_stored_once_and_a_jump_is_a_gap() {
    let mut story = Story::awake();
    story.prompt("a").unwrap();
    story.hear(1, [started("a", Some(1)), said("x")]);
    story.hear(2, [said("x"), said("y")]);
    story.hear(9, [said("z")]);
    assert_eq!(story.output(), "1:x 1:y gap 1:z ");
}

#[test]
fn events_of_an_older_container_are_ignored() {
    let mut story = Story::awake();
    story.die();
    story.start();
    let late = WorkerEvent { seq: 1, time: story.now, kind: said("late") };
    story.apply(Change::Events { generation: 1, events: Arc::new(vec![late]) });
    story.apply(Change::Stop { generation: 1, cause: killed(), then: After::Sleep });
    assert_eq!((story.output().as_str(), story.record.state()), ("", SessionState::Idle));
}

#[test]
fn a_death_interrupts_the_running_turn_and_keeps_the_queue() {
    let mut story = Story::awake();
    story.prompt("a").unwrap();
    story.prompt("b").unwrap();
    story.hear(1, [started("a", Some(1))]);
    story.die();
    assert_eq!(story.endings(), [(1, Outcome::Interrupted, Some(137))]);
    assert_eq!(story.step(), Some(Step::Wake));
    story.start();
    assert!(matches!(story.step(), Some(Step::Deliver { turn: 2, .. })));
}

#[test]
fn a_prompt_is_delivered_again_only_if_the_spool_shows_that_it_never_began() {
    for (intact, endings) in [(true, vec![]), (false, vec![(1, Outcome::Interrupted, None)])] {
        let mut story = Story::awake();
        story.prompt("a").unwrap();
        story.stop(killed(), After::Sleep);
        story.tear_down(intact);
        assert_eq!(story.endings(), endings);
    }
}

#[test]
fn three_deaths_in_five_minutes_fail_the_session_until_it_is_restarted() {
    let mut story = Story::awake();
    for minutes in [0, 3, 3] {
        story.now += SignedDuration::from_mins(minutes);
        story.die();
        assert_eq!(story.record.state(), SessionState::Asleep);
        story.start();
    }
    story.die();
    assert_eq!(story.prompt("a").unwrap_err().code, Code::SessionFailed);
    assert_eq!(story.step(), None);

    story.stop(asked(), After::Start);
    story.tear_down(true);
    story.start();
    story.die();
    assert_eq!(story.record.state(), SessionState::Asleep);
}

#[test]
fn a_stop_of_our_own_is_no_death() {
    let mut story = Story::awake();
    story.stop(asked(), After::Sleep);
    story.die();
    assert_eq!(story.record.deaths, []);
    assert_eq!(story.transcript.last().unwrap().kind, EventKind::Asleep { reason: "asked".into() });
}

#[test]
fn a_prompt_that_arrives_while_the_session_stops_wakes_it_again() {
    let mut story = Story::awake();
    story.stop(asked(), After::Sleep);
    story.prompt("a").unwrap();
    story.tear_down(true);
    assert_eq!((story.step(), story.endings()), (Some(Step::Wake), vec![]));
}

#[test]
fn prompts_wait_for_an_install_and_only_its_success_leaves_a_marker() {
    let mut story = Story::awake();
    let began = || WorkerEventKind::InstallStarted { commands: vec!["make".into()] };
    let ended = |end| WorkerEventKind::InstallFinished { end, marker: Some("m".into()) };
    story.apply(Change::InstallExpected { generation: 1, seq: 1 });
    story.prompt("a").unwrap();
    assert!(matches!(story.step(), Some(Step::WatchInstall(_))));
    story.hear(1, [began()]);
    assert!(matches!(story.step(), Some(Step::WatchInstall(_))));
    story.hear(2, [ended(FinishedInstall::COMPLETED)]);
    assert!(matches!(story.step(), Some(Step::Deliver { .. })) && story.record.install.marker.is_some());

    story.hear(3, [began(), ended(FinishedInstall::interrupted("stopped"))]);
    assert_eq!(story.record.install.marker, None);
    story.hear(5, [began(), ended(FinishedInstall::COMPLETED), began()]);
    story.apply(Change::InstallLost { generation: 1 });
    assert!(matches!(story.step(), Some(Step::Deliver { .. })) && story.record.install.marker.is_none());

    story.hear(8, [began()]);
    story.die();
    story.start();
    assert!(!story.record.is_installing());
    for event in &story.transcript {
        assert_eq!(serde_json::from_str::<Event>(&serde_json::to_string(event).unwrap()).unwrap(), *event);
    }
}

#[test]
fn a_self_woken_turn_goes_ahead_of_a_waiting_prompt() {
    let mut story = Story::awake();
    story.prompt("a").unwrap();
    story.hear(1, [started("wake", None), said("x")]);
    assert_eq!((story.step(), story.output().as_str()), (None, "2:x "));
    story.hear(3, [finished("wake")]);
    assert!(matches!(story.step(), Some(Step::Deliver { turn: 1, .. })));
}

#[test]
fn only_the_worker_can_end_a_turn_that_it_may_have_begun() {
    let mut story = Story::awake();
    story.prompt("a").unwrap();
    story.prompt("b").unwrap();
    story.apply(Change::Interrupt { turn: 1 });
    story.apply(Change::Interrupt { turn: 2 });
    assert_eq!(story.endings(), [(2, Outcome::Interrupted, None)]);
    assert!(matches!(story.step(), Some(Step::Interrupt { key, .. }) if key == "a"));
}

#[test]
fn a_lease_is_never_released_under_a_container_and_never_woken_once_released() {
    let mut story = Story::awake();
    assert_eq!(
        story.edit(|draft| draft.apply(Change::LeaseReleasing { generation: 1 })).unwrap_err().code,
        Code::SessionBusy
    );
    story.die();
    story.apply(Change::LeaseReleasing { generation: 1 });
    story.apply(Change::Wake);
    assert_eq!(story.step(), Some(Step::FinishRelease));
    assert_eq!(story.prompt("a").unwrap_err().code, Code::WorkspaceUnavailable);
}

#[test]
fn a_turn_is_committed_once_before_the_next_begins_and_never_under_a_running_one() {
    let mut story = Story::awake();
    let next = |story: &Story| next_step(&story.record, &Memory::default());
    story.prompt("a").unwrap();
    story.prompt("b").unwrap();
    story.hear(1, [started("a", Some(1)), finished("a"), started("wake", None)]);
    assert_eq!(next(&story), None);
    story.hear(4, [finished("wake")]);
    use PostTurnStage::*;
    for (turn, stage, then) in [(1, Commit, Some(Push)), (1, Push, None), (3, Commit, None)] {
        let Some(Step::PostTurn(done)) = next(&story) else { panic!("nothing is owed for turn {turn}") };
        assert_eq!((done.finished.turn, done.stage), (turn, stage));
        story.apply(Change::PostTurn {
            done,
            event: Some(EventKind::Notice { text: "once".into() }),
            next: then,
        });
    }
    assert!(matches!(next(&story), Some(Step::Deliver { turn: 2, .. })));
}

#[test]
fn a_check_for_unsaved_work_is_void_once_the_session_has_woken_since() {
    let mut story = Story::awake();
    story.die();
    story.start();
    story.die();
    let stale_check = Change::LeaseReleasing { generation: 1 };
    assert_eq!(story.edit(|draft| draft.apply(stale_check)).unwrap_err().code, Code::SessionBusy);
}

#[test]
fn a_failed_archive_goes_back_to_the_workspace_only_if_it_was_not_yet_packed() {
    for (packed, state) in [(false, SessionState::Asleep), (true, SessionState::Archived)] {
        let mut story = Story::awake();
        story.stop(asked(), After::Archive);
        story.tear_down(true);
        assert_eq!(story.prompt("a").unwrap_err().code, Code::SessionArchived);
        if packed {
            story.apply(Change::LeasePacked(Packed { unsaved: Vec::new() }));
        }
        story.apply(Change::ArchivingEnded);
        assert_eq!(story.record.state(), state);
    }
}

#[test]
fn costs_add_up_and_requests_last_until_they_are_settled_or_the_container_goes() {
    let mut story = Story::awake();
    let cost = |cost| Activity::Usage(Usage { cost: Some(cost), ..Usage::default() });
    let ask =
        |id: &str| Activity::PermissionRequested { id: id.into(), tool: "Bash".into(), input: "ls".into() };
    let allowed = Activity::PermissionSettled { id: "1".into(), decision: Decision::Allow };
    let activities = [cost(0.5), cost(-9.0), cost(0.25), ask("1"), ask("2"), allowed];
    story.hear(1, activities.map(|activity| WorkerEventKind::Activity { turn: None, activity }));
    assert_eq!(story.record.usage.cost, Some(0.75));
    assert_eq!(
        story.record.requests.iter().map(|request| (&*request.id, request.seq)).collect::<Vec<_>>(),
        [("2", 6)]
    );
    story.die();
    assert_eq!(story.record.requests, []);

    for event in &story.transcript {
        assert_eq!(serde_json::from_str::<Event>(&serde_json::to_string(event).unwrap()).unwrap(), *event);
    }
    assert_eq!(serde_json::to_value(&story.transcript[4]).unwrap()["type"], "permission_requested");
}

#[test]
fn a_record_from_before_the_sessions_first_container_never_discards_its_work_or_reruns_its_prompt() {
    let mut story = Story { record: record(), ..Story::awake() };
    story.prompt("a").unwrap();
    assert!(is_behind(&story.record, 1) && !is_behind(&story.record, 0) && !is_behind(&awake(), 1));
    story.apply(Change::Restored);
    assert_eq!(
        (story.endings(), story.record.lease.state),
        (vec![(1, Outcome::Interrupted, None)], LeaseState::Active)
    );
    story.record.turns = 0;
    assert_eq!(after_failed_start(&story.record, &Code::DockerUnavailable.error("down")), None);
}

#[test]
fn a_helper_that_keeps_dying_is_given_up_on_and_an_outage_is_not() {
    let gives_up = |code: Code, failures| {
        matches!(respond(&record(), &Step::Archive, &code.error(""), failures), Response::GiveUp(_))
    };
    assert!(
        !gives_up(Code::DockerFailed, 1)
            && gives_up(Code::DockerFailed, 2)
            && !gives_up(Code::DockerUnavailable, 99)
    );
}

#[test]
fn a_removal_that_may_have_deleted_the_workspace_is_not_given_up() {
    let (mut record, step) = (awake(), Step::Remove { discard: false });
    let failure = Code::DockerFailed.error("try again");
    record.lease.state = LeaseState::Active;
    assert!(matches!(respond(&record, &step, &failure, 2), Response::GiveUp(_)));
    record.lease.state = LeaseState::Releasing;
    assert!(matches!(respond(&record, &step, &failure, 2), Response::RetryAndTell));
}

#[test]
fn a_failed_open_is_removed_but_an_outage_only_delays_a_wake() {
    let (outage, bad_image) = (Code::DockerUnavailable.error("down"), Code::UnknownImage.error("gone"));
    assert_eq!(after_failed_start(&record(), &outage), Some(After::Remove { discard: true }));
    assert_eq!(after_failed_start(&awake(), &outage), None);
    assert_eq!(after_failed_start(&awake(), &bad_image), Some(After::Fail { reason: "gone".into() }));
}

#[test]
fn whatever_a_worker_sends_each_turn_ends_once_and_the_numbers_rise_by_one() {
    for seed in 0..300 {
        let (mut random, mut story) = (fastrand::Rng::with_seed(seed), Story::awake());
        for count in 0..60 {
            let key = random.u8(..8).to_string();
            let next = if let Cursor::At(seq) = story.record.cursor { seq + random.u64(0..3) } else { 1 };
            match random.u8(..10) {
                0 | 1 => drop(story.prompt(&if count < 8 { count.to_string() } else { format!("k{count}") })),
                2 => {
                    story.hear(next, [started(&key, random.choice([None, Some(1), Some(u64::MAX)]).unwrap())])
                }
                3 => story.hear(next, [said("x"), finished(&key)]),
                4 => story.apply(Change::Interrupt { turn: random.u64(..8) }),
                5 => story.stop(random.choice([killed(), asked()]).unwrap(), After::Sleep),
                6 => story.stop(asked(), After::Start),
                7 => story.tear_down(random.bool()),
                _ => story.start(),
            }
        }
        story.stop(asked(), After::Remove { discard: true });
        story.tear_down(true);

        let mut ended: Vec<_> = story.endings().into_iter().map(|(turn, ..)| turn).collect();
        ended.sort();
        assert!(ended.into_iter().eq(1..=story.record.turns), "seed {seed}");
        assert!(story.transcript.iter().map(|event| event.seq).eq(1..=story.record.last_seq), "seed {seed}");
    }
}

#[test]
fn a_pinned_session_is_revived_later_after_each_death_until_it_fails() {
    let mut story = Story::awake();
    story.edit(|draft| draft.pin(true)).unwrap();
    let die = |story: &mut Story| {
        let (generation, cause) = (story.record.generation, StopCause::Died { exit: Exit::Vanished });
        story.apply(Change::Stop { generation, cause, then: After::Sleep });
        story.apply(Change::Stopped { generation });
        next_step(&story.record, &Memory::default())
    };
    for seconds in [1, 10, 30] {
        let due = story.now + SignedDuration::from_secs(seconds);
        assert_eq!(die(&mut story), Some(Step::Revive(due)));
        assert!(story.record.is_live());
        story.now = due;
        story.start();
    }
    assert_eq!(die(&mut story), None);
    assert_eq!(story.record.state(), SessionState::Failed);
}

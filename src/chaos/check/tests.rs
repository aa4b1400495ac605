//! Each test spoils a sound history in one way, and expects the property that this breaks.

use std::collections::BTreeSet;

use berth_actors::model::{
    ContainerId, Event, EventKind, GapReason, Outcome, OutputStream, Ownership, SessionId, SessionState,
};
use jiff::Timestamp;

use super::{Property::*, *};
use crate::{
    chaos::{
        Resources,
        script::Script,
        survey::{Listed, Survey},
    },
    docker::{Labelled, Purpose},
};

const DIED: &str = "the container exited with code 137";
const RECLAIMED: &str = "it was idle and memory was short";

fn id() -> SessionId {
    SessionId::from_random(u64::MAX)
}

fn properties(found: impl IntoIterator<Item = Violation>) -> Vec<Property> {
    let mut properties: Vec<_> = found.into_iter().map(|violation| violation.property).collect();
    properties.dedup();
    properties
}

fn started(turn: u64, self_woken: bool) -> EventKind {
    EventKind::TurnStarted { turn, self_woken }
}

fn output(turn: u64, text: &str) -> EventKind {
    EventKind::Output { turn, stream: OutputStream::Stdout, text: text.into() }
}

fn finished(turn: u64, outcome: Outcome, reason: Option<&str>) -> EventKind {
    EventKind::TurnFinished { turn, outcome, exit_code: None, reason: reason.map(Into::into) }
}

fn asleep(reason: &str) -> EventKind {
    EventKind::Asleep { reason: reason.into() }
}

/// One prompt that completed in the container "c".
struct Story {
    kinds: Vec<EventKind>,
    account: Account,
    targets: Targets,
}

const FIRST_OUTPUT: usize = 3;
const END: usize = 5;

impl Story {
    fn new() -> Self {
        let commit = "a".repeat(40).parse().unwrap();
        let kinds = vec![
            EventKind::ContainerStarted { container: ContainerId("c".into()) },
            EventKind::PromptQueued { turn: 1, text: String::new() },
            started(1, false),
            output(1, "k 1\nk 2\n"),
            output(1, "k 3\nk 4\nk 5\n"),
            finished(1, Outcome::Completed, None),
            EventKind::Committed { turn: Some(1), commit, summary: String::new() },
        ];
        let script = Script { key: "k".into(), bursts: 1, wakes_later: false };
        let account = Account {
            id: id(),
            sent: vec![Sent { script, turn: 1, interrupted: false }],
            seen: Vec::new(),
            transcript: Vec::new(),
            home_marks: vec!["k".into()],
            workspace_marks: Some(vec!["k".into()]),
        };
        Self { kinds, account, targets: Targets::default() }
    }

    fn cut_short(&mut self, reason: &str) {
        self.kinds.truncate(FIRST_OUTPUT + 1);
        self.kinds.extend([finished(1, Outcome::Interrupted, Some(reason)), asleep(reason)]);
    }

    fn numbered(mut self) -> (Account, Targets) {
        let event = |(seq, kind)| Event { seq, time: Timestamp::UNIX_EPOCH, kind };
        self.account.transcript = (1..).zip(self.kinds).map(event).collect();
        self.account.seen = self.account.transcript[..2].to_vec();
        (self.account, self.targets)
    }
}

fn broken_by(change: impl FnOnce(&mut Story)) -> Vec<Property> {
    let mut story = Story::new();
    change(&mut story);
    let (account, targets) = story.numbered();
    properties(session(&account, &targets))
}

#[test]
fn a_prompt_must_run_exactly_once() {
    assert_eq!(broken_by(|_| {}), []);
    assert_eq!(broken_by(|story| story.kinds.truncate(2)), [Turns]);
    assert_eq!(broken_by(|story| story.kinds.push(started(1, false))), [Turns]);
    assert_eq!(broken_by(|story| story.kinds.push(story.kinds[END].clone())), [Turns]);
    assert_eq!(broken_by(|story| story.kinds.push(started(2, false))), [Turns]);
    assert_eq!(broken_by(|story| story.account.home_marks.push("k".into())), [Turns]);
    assert_eq!(broken_by(|story| story.account.home_marks.clear()), [Turns]);
    assert_eq!(broken_by(|story| story.kinds[END] = finished(1, Outcome::Failed, None)), [Turns]);
}

#[test]
fn only_its_own_container_or_its_user_excuses_an_interrupted_turn() {
    let died_when_aiming_at = |container: &str| {
        broken_by(|story| {
            story.cut_short(DIED);
            story.targets.add(id(), container.into());
        })
    };
    assert_eq!(died_when_aiming_at("c"), []);
    assert_eq!(died_when_aiming_at("an earlier one"), [Containers, Turns]);
    let interrupted = |asked| {
        broken_by(|story| {
            story.kinds[END] = finished(1, Outcome::Interrupted, None);
            story.account.sent[0].interrupted = asked;
        })
    };
    assert_eq!((interrupted(true), interrupted(false)), (vec![], vec![Turns]));
}

#[test]
fn output_must_be_complete_ordered_and_unique() {
    assert_eq!(broken_by(|story| drop(story.kinds.remove(FIRST_OUTPUT))), [Output]);
    assert_eq!(broken_by(|story| drop(story.kinds.remove(FIRST_OUTPUT + 1))), [Output]);
    assert_eq!(broken_by(|story| story.kinds.swap(FIRST_OUTPUT, FIRST_OUTPUT + 1)), [Output]);
    assert_eq!(broken_by(|story| story.kinds.swap(FIRST_OUTPUT + 1, END)), [Output]);
    assert_eq!(broken_by(|story| story.kinds.insert(END, story.kinds[FIRST_OUTPUT].clone())), [Output]);
    assert_eq!(broken_by(|story| story.kinds.push(EventKind::Gap { reason: GapReason::Lost })), [Output]);
}

#[test]
fn events_are_numbered_without_a_hole_and_a_follower_gets_the_same_ones() {
    let (sound, targets) = Story::new().numbered();
    let (mut skipping, mut misled) = (sound.clone(), sound);
    skipping.transcript.last_mut().unwrap().seq += 1;
    misled.seen.remove(0);
    assert_eq!([skipping, misled].map(|account| properties(session(&account, &targets))), [[Output]; 2]);
}

#[test]
fn an_idle_container_may_be_reclaimed_but_not_lost() {
    assert_eq!(broken_by(|story| story.kinds.push(asleep(RECLAIMED))), []);
    assert_eq!(broken_by(|story| story.kinds.push(asleep(DIED))), [Containers]);
    assert_eq!(broken_by(|story| story.kinds.push(EventKind::Failed { reason: "no".into() })), [Recovery]);
}

#[test]
fn neither_a_turn_nor_a_background_task_may_be_reclaimed() {
    assert_eq!(broken_by(|story| story.cut_short(RECLAIMED)), [Busy]);
    let in_background = |later: Vec<EventKind>| {
        broken_by(|story| {
            story.account.sent[0].script.wakes_later = true;
            story.kinds.extend(later);
        })
    };
    let woken = vec![started(2, true), output(2, "k woke\n"), finished(2, Outcome::Completed, None)];
    assert_eq!(in_background(woken), []);
    assert_eq!(in_background(vec![asleep(RECLAIMED)]), [Busy]);
}

#[test]
fn work_is_kept_and_committed_once() {
    assert_eq!(broken_by(|story| story.account.workspace_marks = Some(Vec::new())), [Work]);
    assert_eq!(broken_by(|story| story.kinds.truncate(END + 1)), [Work]);
    assert_eq!(broken_by(|story| story.kinds.push(story.kinds[END + 1].clone())), [Work]);
}

fn container(name: &str, purpose: Purpose, session: Option<SessionId>) -> Labelled {
    Labelled { id: name.into(), purpose, session, generation: None, is_running: true }
}

fn at_odds(change: impl FnOnce(&mut Survey)) -> Vec<Property> {
    let names = BTreeSet::from([id().to_string()]);
    let mut survey = Survey {
        sessions: vec![Listed {
            id: id(),
            state: SessionState::Idle,
            ownership: Ownership::Managed,
            container: Some("c".into()),
            has_archive: false,
            run_dirs: 1,
        }],
        containers: vec![container("c", Purpose::Agent, Some(id())), container("g", Purpose::Gateway, None)],
        workspaces: names.clone(),
        session_dirs: names.clone(),
        passes: names,
        ..Survey::default()
    };
    change(&mut survey);
    properties(agreement(&survey, &[id()].into()))
}

#[test]
fn records_containers_and_directories_must_agree() {
    assert_eq!(at_odds(|_| {}), []);
    let changes: [fn(&mut Survey); 10] = [
        |survey| *survey = Survey::default(),
        |survey| survey.sessions[0].state = SessionState::Busy,
        |survey| survey.sessions[0].has_archive = true,
        |survey| survey.sessions[0].run_dirs = 2,
        |survey| survey.containers[0].is_running = false,
        |survey| survey.containers[0].id = "another".into(),
        |survey| survey.containers.push(container("helper", Purpose::Other, Some(id()))),
        |survey| survey.containers[1].is_running = false,
        |survey| survey.workspaces.clear(),
        |survey| survey.session_dirs.clear(),
    ];
    assert_eq!(changes.map(at_odds), [[Agreement]; 10]);
}

#[test]
fn what_has_no_record_is_a_leak_unless_it_is_a_standbys() {
    let other = SessionId::from_random(0);
    let changes: [fn(&mut Survey, SessionId); 5] = [
        |survey, other| survey.containers.push(container("d", Purpose::Agent, Some(other))),
        |survey, other| survey.networks_and_volumes.push(container("v", Purpose::Other, Some(other))),
        |survey, other| survey.workspaces.extend([other.to_string()]),
        |survey, other| survey.session_dirs.extend([other.to_string()]),
        |survey, other| survey.passes.extend([other.to_string()]),
    ];
    for change in changes {
        assert_eq!(at_odds(|survey| change(survey, other.clone())), [Leaks]);
        let as_standby = at_odds(|survey| {
            change(survey, other.clone());
            survey.standbys.insert(other.clone());
        });
        assert_eq!(as_standby, []);
    }
    let gateway = Survey { containers: vec![container("g", Purpose::Gateway, None)], ..Survey::default() };
    assert_eq!(
        [Survey::default(), gateway].map(|survey| properties(vacancy(&survey))),
        [vec![], vec![Leaks]]
    );
}

#[test]
fn any_change_to_a_users_directory_shows() {
    let directory = tempfile::tempdir().unwrap();
    let (look, file) = (|| crate::chaos::snapshot(directory.path()).unwrap(), directory.path().join("file"));
    let empty = look();
    assert_eq!(untouched(&empty, &look()), None);
    std::fs::write(&file, "one").unwrap();
    let written = look();
    std::fs::write(&file, "two").unwrap();
    for (before, after) in [(&empty, &written), (&written, &empty), (&written, &look())] {
        assert_eq!(properties(untouched(before, after)), [UsersFiles]);
    }
}

#[test]
fn a_daemon_must_not_grow() {
    let first = Resources { after_faults: 0, memory: 8 << 20, tasks: 20, descriptors: 20 };
    assert_eq!(flat(first, Resources { tasks: 22, ..first }), []);
    for last in [
        Resources { memory: 40 << 20, ..first },
        Resources { tasks: 40, ..first },
        Resources { descriptors: 40, ..first },
    ] {
        assert_eq!(properties(flat(first, last)), [Leaks]);
    }
}

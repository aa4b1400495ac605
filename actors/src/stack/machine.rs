//! What to do about a stack: a pure function of the record, the workspace's files and what Docker has.
//!
//! ```text
//!  Down ──the session is awake and names a Compose file──► Up ──changed, damaged──► Up
//!   ▲                                                      │
//!   └───── Stopping ◄──reclaimed, reset, no longer named───┘
//! ```

use crate::{
    model::{After, LeaseState, Phase, SessionId, SessionRecord, StackState},
    ports::{Reading, ServiceState, ServiceView, Survey},
};

#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    Apply {
        digest: String,
    },
    /// Containers run that the record does not know of, as after a backup was restored.
    Adopt,
    Stop,
    Dismantle,
}

/// How much a look may do about a file that has not changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Zeal {
    /// Nothing, so that what can't be repaired is not tried in a loop.
    Watch,
    /// Replace containers that are gone.
    Repair,
    /// Also try again what failed or crashed.
    Retry,
    /// Also start what ended well, be it a server that was shut down or a job that is done.
    Start,
}

/// Whether the workspace is there for services to use.
pub fn may_run(record: &SessionRecord) -> bool {
    let is_leaving = matches!(
        record.phase,
        Phase::Archiving
            | Phase::Unarchiving
            | Phase::Removing { .. }
            | Phase::Stopping { then: After::Archive | After::Remove { .. }, .. }
    );
    let lease = &record.lease;
    !is_leaving && !record.is_standby() && lease.state == LeaseState::Active && lease.packed.is_none()
}

/// A stack that is up stays up while its session sleeps. One that is down waits for a wake, and for the
/// install, whose files its services may need.
pub fn is_wanted(record: &SessionRecord) -> bool {
    may_run(record)
        && match record.stack.state {
            StackState::Up => true,
            StackState::Down => matches!(record.phase, Phase::Awake { .. }) && !record.is_installing(),
            StackState::Stopping => false,
        }
}

pub fn decide(record: &SessionRecord, reading: &Reading, survey: &Survey, zeal: Zeal) -> Option<Action> {
    let stack = &record.stack;
    if stack.state == StackState::Stopping {
        return Some(Action::Stop);
    }
    if !may_run(record) {
        let is_given_up = record.lease.is_released() && record.phase.is_at_rest();
        return (is_given_up && survey.size() > 0).then_some(Action::Dismantle);
    }
    let is_running = survey.supports > 0 || survey.services.iter().any(|service| service.state.is_running());
    if stack.state == StackState::Down && is_running {
        return Some(Action::Adopt);
    }
    let digest = match reading {
        _ if !is_wanted(record) => return None,
        Reading::Unnamed => return stack.is_up().then_some(Action::Stop),
        Reading::Unknown(_) | Reading::Refused(_) => return None,
        Reading::Ready(project) => project.digest(),
    };
    let has_crashed = survey.services.iter().any(|service| service.exit_code.is_some_and(|code| code != 0));
    let needed = match &stack.applied {
        Some(applied) if applied.digest != digest => Zeal::Watch,
        None => Zeal::Watch,
        Some(applied) if applied.failure.is_some() => Zeal::Retry,
        Some(applied) if survey.size() < applied.size => Zeal::Repair,
        Some(_) if has_crashed => Zeal::Retry,
        Some(_) if survey.services.iter().any(|service| !service.state.is_running()) => Zeal::Start,
        Some(_) => return None,
    };
    (zeal >= needed).then(|| Action::Apply { digest: digest.into() })
}

pub fn ailment(
    session: &SessionId,
    ServiceView { name, state, exit_code, .. }: &ServiceView,
) -> Option<String> {
    let trouble = match (state, exit_code) {
        (ServiceState::Unhealthy, _) => "is unhealthy".into(),
        (ServiceState::Restarting, _) => "keeps exiting".into(),
        (_, Some(code @ 1..)) => format!("exited with code {code}"),
        _ => return None,
    };
    Some(format!("{name} {trouble}; `berth services {session} {name}` shows its log"))
}

/// The services in trouble that the transcript has not named since they were started, with what to say.
pub fn new_ailments(record: &SessionRecord, services: &[ServiceView]) -> Vec<(String, String)> {
    let Some(applied) = record.stack.applied.as_ref().filter(|_| is_wanted(record)) else {
        return Vec::new();
    };
    let untold =
        services.iter().filter(|it| applied.failure.is_none() && !record.stack.ailing.contains(&it.name));
    untold.filter_map(|it| Some((it.name.clone(), ailment(&record.id, it)?))).collect()
}

pub fn awaits_health(survey: &Survey) -> bool {
    survey.services.iter().any(|service| service.state == ServiceState::Starting)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::{
        model::{Applied, ContainerId, Result, StackRecord},
        ports::{Launched, Project},
        session::tests::awake,
    };

    struct File(&'static str);

    #[async_trait::async_trait]
    impl Project for File {
        fn digest(&self) -> &str {
            self.0
        }

        async fn up(&self) -> Result<Launched> {
            unreachable!("a decision has no effects")
        }
    }

    fn file(digest: &'static str) -> Reading {
        Reading::Ready(Arc::new(File(digest)))
    }

    fn apply(digest: &str) -> Option<Action> {
        Some(Action::Apply { digest: digest.into() })
    }

    fn down() -> SessionRecord {
        let mut record = awake();
        record.lease.state = LeaseState::Active;
        record
    }

    fn up(failure: Option<&str>) -> SessionRecord {
        let applied = Some(Applied { digest: "a".into(), size: 2, failure: failure.map(Into::into) });
        SessionRecord {
            stack: StackRecord { state: StackState::Up, applied, ..Default::default() },
            ..down()
        }
    }

    fn seen(exit_code: Option<i32>) -> Survey {
        let state = exit_code.map_or(ServiceState::Running, |_| ServiceState::Exited);
        let container = ContainerId("c".into());
        let service = ServiceView { name: "db".into(), state, exit_code, image: "i".into(), container };
        Survey { services: vec![service], supports: 1, stranded: None }
    }

    #[test]
    fn compose_runs_again_only_for_a_change_damage_or_a_retry() {
        let lost_relay = Survey { supports: 0, ..seen(None) };
        for (record, digest, survey, expected) in [
            (up(None), "a", seen(None), [false; 3]),
            (up(None), "a", seen(Some(0)), [false; 3]),
            (up(None), "b", seen(None), [true; 3]),
            (up(Some("no image")), "b", seen(None), [true; 3]),
            (down(), "a", Survey::default(), [true; 3]),
            (up(None), "a", lost_relay, [false, true, true]),
            (up(None), "a", seen(Some(1)), [false, false, true]),
            (up(Some("no image")), "a", Survey::default(), [false, false, true]),
        ] {
            let actions = [Zeal::Watch, Zeal::Repair, Zeal::Retry]
                .map(|zeal| decide(&record, &file(digest), &survey, zeal));
            assert_eq!(actions, expected.map(|runs| apply(digest).filter(|_| runs)), "{:?}", record.stack);
        }
    }

    #[test]
    fn a_bad_file_leaves_the_stack_alone_and_an_unnamed_one_stops_it() {
        let decided = |reading| decide(&up(None), &reading, &seen(Some(1)), Zeal::Retry);
        assert_eq!(decided(Reading::Refused("privileged".into())), None);
        assert_eq!(decided(Reading::Unknown("berth.toml:1".into())), None);
        assert_eq!(decided(Reading::Unnamed), Some(Action::Stop));
    }

    #[test]
    fn sleep_neither_starts_nor_stops_a_stack_and_leaving_starts_none() {
        let decided = |record, phase, survey| {
            decide(&SessionRecord { phase, ..record }, &file("b"), &survey, Zeal::Retry)
        };
        assert_eq!(decided(down(), Phase::Asleep, Survey::default()), None);
        assert_eq!(decided(down(), Phase::Asleep, seen(None)), Some(Action::Adopt));
        assert_eq!(decided(up(None), Phase::Asleep, seen(None)), apply("b"));
        for phase in [Phase::Archiving, Phase::Unarchiving, Phase::Removing { discard: false }] {
            assert_eq!(decided(up(None), phase, seen(None)), None);
        }
    }
}

//! What follows a turn: a commit in a managed workspace, then a push and a command if the profile asks for
//! them. A failure here is a notice, and never changes the turn's outcome.

use super::{Change, steps::read_prompt};
use crate::{
    lease::{CommitTurn, PushCommits},
    model::{
        Code, Error, EventKind, FinishedTurn, Ownership, PostTurn, PostTurnStage, Result, SessionRecord,
    },
    world::Family,
};

/// A passing failure is tried this often. After that the next turn's commit takes the work along.
const TRIES: usize = 4;
const SUBJECT_CHARACTERS: usize = 72;

pub(super) async fn run(
    family: &Family,
    record: &SessionRecord,
    owed: PostTurn,
    earlier_failures: usize,
) -> Result<()> {
    let (turn, settings) = (owed.finished.turn, family.world.settings());
    let profile = settings.profile(&record.spec.profile).cloned().unwrap_or_default();
    let notice = |what: &str, error: Error| {
        let is_our_own = matches!(error.code, Code::ActorRestarted | Code::ActorStopped | Code::StoreFailed);
        if is_our_own || (error.is_transient() && earlier_failures + 1 < TRIES) {
            return Err(error);
        }
        Ok(EventKind::Notice { text: format!("the work of turn {turn} was not {what}: {error}") })
    };
    let event = match (owed.stage, &profile.after_turn) {
        (PostTurnStage::Commit, _) if record.lease.ownership() == Ownership::Managed => {
            let message = subject(read_prompt(family, owed.prompt_seq).await?.as_deref(), turn);
            match family.lease.call(CommitTurn { turn, message }).await {
                Ok(made) => {
                    made.map(|(commit, summary)| EventKind::Committed { turn: Some(turn), commit, summary })
                }
                Err(error) => Some(notice("committed", error)?),
            }
        }
        (PostTurnStage::Push, _) => {
            family.lease.call(PushCommits {}).await.err().map(|error| notice("pushed", error)).transpose()?
        }
        (PostTurnStage::Command, Some(command)) => {
            let said =
                family.world.run_hook("after_turn", command, record, variables(record, owed.finished)).await;
            said.map(|text| EventKind::Notice { text })
        }
        _ => None,
    };
    let later = [
        (PostTurnStage::Push, profile.push && record.lease.remote().is_some()),
        (PostTurnStage::Command, profile.after_turn.is_some()),
    ];
    let next =
        later.into_iter().find(|&(stage, wanted)| wanted && stage > owed.stage).map(|(stage, _)| stage);
    family.commit(Change::PostTurn { done: owed, event, next }).await.map(drop)
}

fn variables(
    record: &SessionRecord,
    FinishedTurn { turn, outcome, exit_code }: FinishedTurn,
) -> Vec<(&'static str, String)> {
    vec![
        ("BERTH_TURN", turn.to_string()),
        ("BERTH_OUTCOME", format!("{outcome:?}").to_lowercase()),
        ("BERTH_EXIT_CODE", exit_code.map(|code| code.to_string()).unwrap_or_default()),
        ("BERTH_COST", record.usage.cost.map(|cost| format!("{cost:.4}")).unwrap_or_default()),
    ]
}

fn subject(prompt: Option<&str>, turn: u64) -> String {
    let first_line = prompt.and_then(|prompt| prompt.trim().lines().next()).unwrap_or_default().trim();
    let mut characters =
        first_line.chars().map(|character| if character.is_control() { ' ' } else { character });
    let subject: String = characters.by_ref().take(SUBJECT_CHARACTERS).collect();
    match characters.next() {
        Some(_) => subject + "…",
        None if subject.trim().is_empty() => format!("Turn {turn}"),
        None => subject,
    }
}

#[cfg(test)]
mod tests {
    use super::subject;

    #[test]
    fn the_subject_is_the_first_line_of_the_prompt_as_plain_text() {
        assert_eq!(subject(Some("\n fix\u{1b}[2J it\r\nand more"), 1), "fix [2J it");
        assert_eq!(subject(Some(&"é".repeat(100)), 1), "é".repeat(72) + "…");
        assert_eq!(subject(None, 3), "Turn 3");
    }
}

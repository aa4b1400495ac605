//! What follows a turn in a managed workspace: a commit, and a push if the profile asks for one. A failure
//! here is a notice, and never changes the turn's outcome.

use super::{Change, steps::read_prompt};
use crate::{
    lease::{CommitTurn, PushCommits},
    model::{Code, Error, EventKind, PostTurn, PostTurnStage, Result, SessionRecord},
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
    let turn = owed.turn;
    let notice = |what: &str, error: Error| {
        let is_our_own = matches!(error.code, Code::ActorRestarted | Code::ActorStopped | Code::StoreFailed);
        if is_our_own || (error.is_transient() && earlier_failures + 1 < TRIES) {
            return Err(error);
        }
        Ok(format!("the work of turn {turn} was not {what}: {error}"))
    };
    let change = match owed.stage {
        PostTurnStage::Commit => {
            let message = subject(read_prompt(family, owed.prompt_seq).await?.as_deref(), turn);
            let event = match family.lease.call(CommitTurn { turn, message }).await {
                Ok(made) => {
                    made.map(|(commit, summary)| EventKind::Committed { turn: Some(turn), commit, summary })
                }
                Err(error) => Some(EventKind::Notice { text: notice("committed", error)? }),
            };
            let pushes =
                family.world.settings().profile(&record.spec.profile).is_ok_and(|profile| profile.push);
            Change::PostTurnCommit { turn, event, then_push: pushes && record.lease.remote().is_some() }
        }
        PostTurnStage::Push => {
            let failure = family.lease.call(PushCommits {}).await.err();
            Change::PostTurnPush { turn, notice: failure.map(|error| notice("pushed", error)).transpose()? }
        }
    };
    family.commit(change).await.map(drop)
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

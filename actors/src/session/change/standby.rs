//! The two ends of a standby. Both are decided in the store's transaction, so only one can happen.

use super::{Change, Draft};
use crate::model::{After, Claimant, Code, Name, Phase, Result, StopCause};

impl Draft {
    pub fn claim(&mut self, Claimant { agent, name, key }: Claimant) -> Result<()> {
        let record = &mut self.record;
        if !record.is_standby() || !matches!(record.phase, Phase::Awake { .. }) {
            return Err(Code::SessionBusy.error(format_args!("{} is no longer a standby", record.id)));
        }
        record.standby = None;
        record.spec.agent = agent;
        record.name = name;
        record.open_key = Some(key);
        record.created_at = self.now;
        Ok(())
    }

    pub fn recover_claim(&mut self, agent: Option<String>, name: Option<Name>) -> Result<()> {
        if self.record.is_standby() {
            (self.record.spec.agent, self.record.name) = (agent, name);
            self.apply(Change::Restored)?;
        }
        Ok(())
    }

    pub(super) fn retire_standby(&mut self) {
        let cause = StopCause::Asked { reason: "the standby was retired".into() };
        self.stop(cause, After::Remove { discard: true });
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::{
        model::{Exit, SessionRecord, Stamp, Standby},
        session::tests::awake,
    };

    fn standby() -> Draft {
        let record = SessionRecord { standby: Some(Standby { daemon: 1, stamp: Stamp(1) }), ..awake() };
        Draft::new(record, Timestamp::UNIX_EPOCH)
    }

    fn claim(draft: &mut Draft) -> Result<()> {
        draft.claim(Claimant { agent: None, name: None, key: "key".into() })
    }

    fn death() -> Change {
        Change::Stop { generation: 1, cause: StopCause::Died { exit: Exit::Vanished }, then: After::Sleep }
    }

    #[test]
    fn a_claimed_standby_can_be_neither_claimed_again_nor_retired() {
        let mut draft = standby();
        claim(&mut draft).unwrap();
        assert!(claim(&mut draft).is_err());
        draft.apply(Change::RetireStandby).unwrap();
        assert!(matches!(draft.record.phase, Phase::Awake { .. }));
        draft.apply(death()).unwrap();
        assert!(matches!(draft.record.phase, Phase::Stopping { then: After::Sleep, .. }));
    }

    #[test]
    fn a_standby_that_died_or_was_retired_is_removed_and_cannot_be_claimed() {
        for end in [death(), Change::RetireStandby] {
            let mut draft = standby();
            draft.apply(end).unwrap();
            assert!(claim(&mut draft).is_err());
            draft.apply(Change::Stopped { generation: 1 }).unwrap();
            assert_eq!(draft.record.phase, Phase::Removing { discard: true });
        }
    }
}

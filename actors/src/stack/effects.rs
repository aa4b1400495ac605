//! The slow work of a stack: looking, and carrying out what was decided.

use std::sync::Arc;

use super::machine::{self, Action};
use crate::{
    model::{Applied, Code, Result, SessionRecord},
    ports::{Launched, Project, Reading, Stack, StackSite, Survey},
    session::{Change, StackChange},
    world::Family,
};

#[derive(Clone)]
pub(super) struct Hands {
    pub family: Family,
    pub handle: Arc<dyn Stack>,
}

pub(super) struct Sight {
    pub record: Arc<SessionRecord>,
    pub reading: Reading,
    /// Docker is not asked about a session that shows no sign of a stack.
    pub survey: Option<Survey>,
}

impl Hands {
    pub fn site(&self, record: &SessionRecord) -> StackSite {
        let world = &self.family.world;
        let settings = world.settings();
        let profile = settings.profile(&record.spec.profile).cloned().unwrap_or_default();
        StackSite {
            lease: record.lease.clone(),
            user: record.spec.user,
            profile_name: record.spec.profile.clone(),
            memory: settings.memory_for(&profile, &world.host),
            profile,
            epoch: record.stack.epoch,
            is_up: record.stack.is_up(),
        }
    }

    pub async fn read(&self, record: &SessionRecord) -> Result<Reading> {
        // The default profile must never stand in for one that allowed less.
        if let Err(error) = self.family.world.settings().profile(&record.spec.profile) {
            return Ok(Reading::Unknown(error.message));
        }
        self.handle.read(&self.site(record)).await
    }

    pub async fn commit(&self, change: StackChange) -> Result<Arc<SessionRecord>> {
        self.family.commit(Change::Stack(change)).await
    }

    pub async fn look(&self, is_sighted: bool) -> Result<Sight> {
        let mut record = self.family.load().await?;
        let mut reading = Reading::Unnamed;
        if machine::is_wanted(&record) {
            reading = self.read(&record).await?;
            let refusal = if let Reading::Refused(reason) = &reading { Some(reason.clone()) } else { None };
            if refusal != record.stack.refusal {
                record = self.commit(StackChange::Checked { refusal }).await?;
            }
        }
        let mut survey = None;
        if is_sighted || record.stack.is_up() || matches!(reading, Reading::Ready(_)) {
            let seen = self.handle.survey(&self.site(&record)).await?;
            if !machine::new_ailments(&record, &seen.services).is_empty() {
                self.commit(StackChange::Seen { services: seen.services.clone() }).await?;
            }
            survey = Some(seen);
        }
        Ok(Sight { record, reading, survey })
    }

    pub async fn perform(self, action: Action, record: Arc<SessionRecord>, reading: Reading) -> Result<()> {
        match (action, reading) {
            (Action::Apply { .. }, Reading::Ready(project)) => self.apply(&*project, &record).await,
            (Action::Apply { .. }, _) => Err(Code::Internal.error("there is no Compose file to apply")),
            (Action::Adopt, _) => self.commit(StackChange::Wanted).await.map(drop),
            (Action::Dismantle, _) => self.dismantle(true).await,
            (Action::Stop, _) => {
                let reason = "berth.toml no longer names a Compose file".into();
                self.commit(StackChange::Stop { reason }).await?;
                self.handle.stop().await?;
                self.commit(StackChange::Stopped).await.map(drop)
            }
        }
    }

    async fn apply(&self, project: &dyn Project, record: &SessionRecord) -> Result<()> {
        if !machine::is_wanted(&*self.commit(StackChange::Applying).await?) {
            return Ok(());
        }
        let Launched { digest, notices, failure } = match project.up().await {
            Ok(launched) => launched,
            Err(error) if error.code == Code::DockerUnavailable => return Err(error),
            Err(error) => Launched {
                digest: project.digest().into(),
                notices: Vec::new(),
                failure: Some(error.message),
            },
        };
        // This fails too if Compose failed only because Docker was away, so that is never recorded.
        let size = self.handle.survey(&self.site(record)).await?.size();
        self.commit(StackChange::Applied { applied: Applied { digest, size, failure }, notices })
            .await
            .map(drop)
    }

    pub async fn dismantle(self, thorough: bool) -> Result<()> {
        let is_up = self.family.load().await?.stack.is_up();
        self.handle.dismantle(thorough || is_up).await?;
        if is_up {
            self.commit(StackChange::Stopped).await?;
        }
        Ok(())
    }
}

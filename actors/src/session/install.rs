//! The session's side of an install. The worker runs it, and the record follows the worker's events.
//!
//! The worker is given a plan when its container starts, with each prompt, and on request. It compares the
//! workspace with the plan's marker, and never runs two installs, or one beside a turn.

use std::time::Duration;

use tokio::time::Instant;

use super::{AwaitInstall, AwaitStage, Change, Install, Interrupted, Session, SessionView, Wake};
use crate::{
    container::{EndInstall, OfferInstall, Probe, Target, Up},
    limits,
    model::{Code, Cursor, ImageId, Ownership, PostTurnStage, Result, SessionRecord},
    protocol::{InstallPlan, InstallSite, Permissions, Secret, Secrets},
    runtime::{Context, Handler, Reply},
    settings::Settings,
    world::Family,
};

const LOOK_INTERVAL: Duration = Duration::from_secs(5);
/// How long past its own deadline a worker has to report an install's end.
const REPORT_WITHIN: Duration = Duration::from_secs(300);

/// An install gets the profile's variables, as for a private registry, but no agent's key.
pub(super) fn plan(
    record: &SessionRecord,
    settings: &Settings,
    image: &ImageId,
    secrets: Secrets,
) -> Result<InstallPlan> {
    let profile = settings.profile(&record.spec.profile)?;
    let plain = profile.env.iter().map(|(name, value)| (name.clone(), Secret::new(value)));
    let is_key = |name: &String| settings.agents.values().any(|agent| agent.secrets.contains(name));
    let has_had_turn = record.last_turn.is_some();
    // Opening waits for the first install. After it, a service or an editor may write beside the next.
    let is_opening = record.is_standby() || record.install.last.is_none();
    Ok(InstallPlan {
        commands: profile.install.clone(),
        env: plain.chain(secrets).filter(|(name, _)| !is_key(name)).collect(),
        image: image.to_string(),
        marker: record.install.marker.clone(),
        timeout: profile.install_timeout,
        workspace: match record.lease.ownership() {
            Ownership::Borrowed => InstallSite::Borrowed,
            Ownership::Managed if is_opening && !has_had_turn => InstallSite::Fresh,
            Ownership::Managed => InstallSite::Used,
        },
        force: None,
        // The agent may have edited the commands, or the scripts that they run.
        needs_consent: profile.permissions == Permissions::Ask && has_had_turn,
    })
}

async fn offer(
    family: &Family,
    record: &SessionRecord,
    target: Target,
    image: &ImageId,
    force: Option<String>,
) -> Result<()> {
    let (settings, generation) = (family.world.settings(), target.generation);
    let secrets = family.world.secrets.read(settings.profile(&record.spec.profile)?, &[]).await?;
    let plan = InstallPlan { force, ..plan(record, &settings, image, secrets)? };
    match family.container.insist(OfferInstall { target, plan }).await?.last_seq {
        Some(seq @ 1..) => family.commit(Change::InstallExpected { generation, seq }).await.map(drop),
        _ => Ok(()),
    }
}

/// Comes before the container counts as started, so that nobody sees it ready and not yet installing.
pub(super) async fn at_start(family: &Family, record: &SessionRecord, up: &Up) -> Result<()> {
    let settings = family.world.settings();
    let has_commands =
        settings.profile(&record.spec.profile).is_ok_and(|profile| !profile.install.is_empty());
    // An adopted container may be in mid-turn, and an owed commit would take in half an install. Both
    // leave it to the next prompt.
    let is_clear = up.generation == record.generation && record.post_turns.is_empty();
    if !(is_clear && (has_commands || up.has_repo_config)) {
        return Ok(());
    }
    let target = Target { generation: up.generation, id: up.container.id.clone() };
    match offer(family, record, target, &up.container.image, None).await {
        Err(error)
            if !matches!(error.code, Code::ActorRestarted | Code::ActorStopped | Code::StoreFailed) =>
        {
            let text = format!("the install could not begin: {error}");
            family.commit(Change::Notice { text }).await.map(drop)
        }
        result => result,
    }
}

/// The install's end arrives through the stream, and that ends this step. This covers its being lost.
pub(super) async fn watch(family: &Family, record: &SessionRecord, target: Target) -> Result<()> {
    let profile = family.world.settings().profile(&record.spec.profile).cloned().unwrap_or_default();
    let since = Instant::now();
    while since.elapsed() < profile.install_timeout.saturating_add(REPORT_WITHIN) {
        tokio::time::sleep(LOOK_INTERVAL).await;
        let Ok(status) = family.container.call(Probe { target: target.clone() }).await else { continue };
        if status.install_running != Some(true)
            && matches!(family.load().await?.cursor, Cursor::At(stored) if Some(stored) >= status.last_seq)
        {
            break;
        }
    }
    family.commit(Change::InstallLost { generation: target.generation }).await.map(drop)
}

async fn again(family: Family, key: String) -> Result<SessionView> {
    limits::check_key(&key)?;
    family.session.call(Wake {}).await?;
    family.session.insist(AwaitStage { stage: PostTurnStage::Commit }).await?;
    let record = family.load().await?;
    // A prompt that waits behind a running install doesn't stand in the way of joining that.
    let is_free = record.pending.is_empty() || record.is_installing();
    let (Some(target), Some(container), true) = (Target::of(&record), record.container(), is_free) else {
        return Err(
            Code::SessionBusy.error(format_args!("session {} is busy; install once it is idle", family.id))
        );
    };
    offer(&family, &record, target, &container.image, Some(key)).await?;
    Ok(SessionView::of(&*family.load().await?, &family.world.host))
}

impl Handler<Install> for Session {
    async fn handle(
        &mut self,
        Install { key }: Install,
        reply: Reply<SessionView>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let (install, presence) =
            (again(self.family.clone(), key.unwrap_or_else(limits::random_key)), self.presence.clone());
        cx.background(reply.send_when(async move {
            let _in_use = presence;
            install.await
        }));
        Ok(())
    }
}

impl Handler<AwaitInstall> for Session {
    async fn handle(
        &mut self,
        _: AwaitInstall,
        reply: Reply<SessionView>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        self.waiters.install.push(reply);
        self.advance(cx);
        Ok(())
    }
}

impl Session {
    pub(super) fn serve_install_waiters(&mut self) {
        if self.record.is_installing() {
            self.waiters.install.retain(|reply| !reply.is_abandoned());
        } else {
            std::mem::take(&mut self.waiters.install).into_iter().for_each(|reply| reply.ok(self.view()));
        }
    }

    /// Replies once the install has ended.
    pub(super) fn interrupt_install(
        &self,
        target: Target,
        reply: Reply<Interrupted>,
        cx: &mut Context<Self>,
    ) {
        let (family, seq) = (self.family.clone(), self.record.last_seq);
        cx.background(reply.send_when(async move {
            family.container.insist(EndInstall { target }).await?;
            family.session.insist(AwaitInstall {}).await?;
            Ok(Interrupted { turn: None, seq })
        }));
    }
}

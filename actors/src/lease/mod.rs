//! `/sessions/<id>/lease`: the only actor that touches the session's directories.
//!
//! Stopping it releases nothing. Only a message does, and whichever message that is, the same check for
//! unsaved work stands in its way.

mod files;
mod messages;
mod release;
mod work;

use std::{collections::HashMap, sync::Arc};

use files::Files;
pub use messages::*;
use serde_json::{Value, json};
use tokio::sync::Mutex;
pub use work::already_there;

use crate::{
    chore::Artifact,
    model::{CommitId, PostTurnStage, RepoConfig, Result, SessionId},
    runtime::{Actor, Context, Done, Handler, Reply, Route, Task, message},
    session::{AwaitStage, Change, Sleep},
    world::Family,
};

/// The right to touch one session's directories. Only this module can make one.
pub struct LeasePermit(SessionId);

impl LeasePermit {
    pub fn session(&self) -> &SessionId {
        &self.0
    }
}

pub struct LeaseActor {
    family: Family,
    /// One operation at a time, in the order asked, so that none runs during or after a release.
    files: Arc<Mutex<Files>>,
    /// Concurrent releases share one attempt and its result, if they agree on `discard`.
    releases: HashMap<bool, (Task, Vec<Reply<ReleaseReport>>)>,
}

message! { Released { discard: bool, result: Result<ReleaseReport> } -> () }

impl Actor for LeaseActor {
    const KIND: &'static str = "lease";
    type Args = Family;

    async fn start(family: Family, _: &mut Context<Self>) -> Result<Self> {
        let directory = family.world.workspaces.directory(LeasePermit(family.id.clone()));
        let files = Arc::new(Mutex::new(Files { family: family.clone(), directory }));
        Ok(Self { family, files, releases: HashMap::new() })
    }

    fn status(&self) -> Value {
        json!({ "working": self.files.try_lock().is_err(), "releasing": !self.releases.is_empty() })
    }

    fn routes() -> Vec<Route<Self>> {
        vec![
            Route::to::<Describe>(),
            Route::to::<Inspect>(),
            Route::to::<ListUnsaved>(),
            Route::to::<Push>(),
            Route::to::<MarkExported>(),
            Route::to::<Release>(),
        ]
    }
}

/// A handler that runs one operation on the files, in its turn. With `settled`, it first lets the commit
/// of a turn that has just ended go ahead.
macro_rules! operation {
    ($message:ident $fields:tt -> $reply:ty, settled: $settled:literal, |$files:ident, $origin:pat_param| $work:expr) => {
        impl Handler<$message> for LeaseActor {
            async fn handle(&mut self, $message $fields: $message, reply: Reply<$reply>, cx: &mut Context<Self>) -> Result<()> {
                let (session, files, $origin) = (self.family.session.clone(), self.files.clone(), reply.origin().clone());
                cx.background(reply.send_when(async move {
                    if $settled {
                        session.insist(AwaitStage { stage: PostTurnStage::Commit }).await?;
                    }
                    let $files = files.lock_owned().await;
                    $work.await
                }));
                Ok(())
            }
        }
    };
}

operation!(Acquire {} -> (), settled: false, |files, _| files.acquire());
operation!(NoteGeneration { generation } -> (), settled: false, |files, _| files.directory.note_generation(generation));
operation!(ReadRepoConfig {} -> RepoConfig, settled: false, |files, _| files.repo_config());
operation!(RenewNote { record } -> (), settled: false, |files, _| files.renew_note(&record));
operation!(Inspect {} -> InspectReport, settled: true, |files, _| files.inspect());
operation!(ListUnsaved {} -> Vec<String>, settled: true, |files, _| files.list_unsaved());
operation!(Diff { stat } -> Option<Artifact>, settled: true, |files, _| files.diff(stat));
operation!(Export { have } -> (Delivered, Option<Artifact>), settled: true, |files, _| files.export(have));
operation!(Push {} -> Delivered, settled: true, |files, origin| Files::commit_and_push(files, origin));
operation!(CommitTurn { turn, message } -> Option<(CommitId, String)>, settled: false, |files, _| files.commit(message, Some(turn)));
operation!(PushCommits {} -> (), settled: false, |files, _| Files::push_new_commits(files));
operation!(CheckSaved {} -> (), settled: false, |files, _| files.check_saved());
operation!(ReleaseVacant { discard } -> ReleaseReport, settled: false, |files, _| files.release(discard));
operation!(ReleaseAndForget { discard } -> ReleaseReport, settled: false, |files, _| files.release_and_forget(discard));
operation!(PackAndRelease {} -> ReleaseReport, settled: false, |files, _| files.pack_and_release());
operation!(Restore {} -> (), settled: false, |files, _| files.restore());

impl Handler<Describe> for LeaseActor {
    async fn handle(&mut self, _: Describe, reply: Reply<LeaseView>, _: &mut Context<Self>) -> Result<()> {
        reply.send(
            self.family.load().await.map(|record| LeaseView::of(&record.lease, &self.family.world.host)),
        );
        Ok(())
    }
}

impl Handler<MarkExported> for LeaseActor {
    async fn handle(
        &mut self,
        MarkExported { commit }: MarkExported,
        reply: Reply<Done>,
        _: &mut Context<Self>,
    ) -> Result<()> {
        reply.send(self.family.commit(Change::Exported { commit }).await.map(|_| Done {}));
        Ok(())
    }
}

impl Handler<Release> for LeaseActor {
    async fn handle(
        &mut self,
        Release { discard }: Release,
        reply: Reply<ReleaseReport>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let (_, waiting) = self.releases.entry(discard).or_insert_with(|| {
            let (session, files) = (self.family.session.clone(), self.files.clone());
            let attempt = async move {
                session.insist(Sleep {}).await?;
                files.lock().await.release(discard).await
            };
            (cx.task(async move { Released { discard, result: attempt.await } }), Vec::new())
        });
        waiting.push(reply);
        Ok(())
    }
}

impl Handler<Released> for LeaseActor {
    async fn handle(
        &mut self,
        Released { discard, result }: Released,
        _: Reply<()>,
        _: &mut Context<Self>,
    ) -> Result<()> {
        if let Some((_, waiting)) = self.releases.remove(&discard) {
            waiting.into_iter().for_each(|reply| reply.send(result.clone()));
        }
        Ok(())
    }
}

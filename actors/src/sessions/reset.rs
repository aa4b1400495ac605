//! Removes every session that holds a lease.

use futures_util::{StreamExt, stream};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Sessions, find};
use crate::{
    lease::ReleaseReport,
    model::{Code, Error, Phase, Result, SessionId},
    runtime::{AddressBook, Context, Handler, Message, PATIENT, Reply, public_message},
    session::{Halt, Remove, Session},
};

const AT_ONCE: usize = 8;

public_message! {
    /// Kill every agent, destroy every session's containers, and then release every lease and forget its
    /// session. A lease that can't be released is kept, and the others are still tried. Archives stay.
    "reset" Reset {
        /// Must be true.
        #[serde(default)]
        #[schemars(example = false)]
        confirm: bool,
        /// Release workspaces that hold unsaved work too.
        #[serde(default)]
        discard: bool,
    } -> ResetReport, within PATIENT
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ResetReport {
    pub attempted: usize,
    pub released: usize,
    pub reports: Vec<ReleaseReport>,
}

async fn ask_each<M: Message + Clone>(
    book: &AddressBook,
    ids: &[SessionId],
    message: M,
) -> Vec<Result<M::Reply>>
where
    Session: Handler<M>,
{
    let ask = |id: &SessionId| {
        let (book, id, message) = (book.clone(), id.clone(), message.clone());
        async move {
            match find(&book, id.as_str()).await?.insist(message.clone()).await {
                Err(error) if error.code == Code::ActorStopped => {
                    find(&book, id.as_str()).await?.insist(message).await
                }
                result => result,
            }
        }
    };
    let asks: Vec<_> = ids.iter().map(ask).collect();
    stream::iter(asks).buffered(AT_ONCE).collect().await
}

fn conclude(ids: Vec<SessionId>, results: Vec<Result<ReleaseReport>>) -> Result<ResetReport> {
    let (attempted, mut reports, mut failures) = (ids.len(), Vec::new(), Vec::new());
    for (id, result) in ids.into_iter().zip(results) {
        match result {
            Ok(report) => reports.push(report),
            // Someone else removed it meanwhile.
            Err(error) if error.code == Code::UnknownSession => {}
            Err(error) => failures.push((id, error)),
        }
    }
    let released = attempted - failures.len();
    if failures.is_empty() {
        return Ok(ResetReport { attempted, released, reports });
    }
    let listed: Vec<_> = failures.iter().map(|(id, error)| format!("{id}: {error}")).collect();
    let (failed, causes): (Vec<_>, Vec<_>) = failures.into_iter().unzip();
    let details = json!({ "attempted": attempted, "released": released, "failed": failed, "causes": causes });
    let error = Code::WorkspaceUnavailable.error(format_args!(
        "released {released} of {attempted} leases and kept the rest: {}",
        listed.join(" | ")
    ));
    Err(Error { details: Some(Box::new(details)), ..error })
}

impl Handler<Reset> for Sessions {
    async fn handle(
        &mut self,
        Reset { confirm, discard }: Reset,
        reply: Reply<ResetReport>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        if !confirm {
            let refusal =
                r#"this kills every agent and removes every session; send {"confirm": true} to go ahead"#;
            reply.send(Err(Code::InvalidRequest.error(refusal)));
            return Ok(());
        }
        let (records, book) = (self.args.world.records.clone(), cx.book().clone());
        let reset = async move {
            let holders = records.all().await?.into_iter().filter(|record| record.phase != Phase::Archived);
            let ids: Vec<_> = holders.filter(|record| !record.is_standby()).map(|record| record.id).collect();
            // A session that can't be halted can't be removed either, and that failure is reported.
            ask_each(&book, &ids, Halt {}).await;
            let results = ask_each(&book, &ids, Remove { discard }).await;
            conclude(ids, results)
        };
        // It runs to the end even if the caller leaves, since half a reset is what nobody asked for.
        cx.background(async move { reply.send(reset.await) });
        Ok(())
    }
}

//! Requests that use a stack.

use futures_util::stream::BoxStream;

use super::{
    AwaitServices, ConnectService, ListServices, OpenLogs, Prepare, Review, StackActor, StackView,
    StartServices,
    effects::Hands,
    machine::{self, Zeal},
};
use crate::{
    model::{Code, Result, StackState},
    ports::{Connection, LogLine, Reading, StackNetwork},
    runtime::{Context, Handler, Reply},
    session::{self, StackChange},
};

async fn view(hands: Hands, changing: bool) -> Result<StackView> {
    let record = hands.family.load().await?;
    let reading = if machine::may_run(&record) { hands.read(&record).await? } else { Reading::Unnamed };
    let services = hands.handle.survey(&hands.site(&record)).await?.services;
    let problem = match reading {
        Reading::Unknown(reason) | Reading::Refused(reason) => Some(reason),
        _ if changing || record.stack.state != StackState::Up => None,
        _ => record
            .stack
            .failure()
            .map(Into::into)
            .or_else(|| services.iter().find_map(|it| machine::ailment(&record.id, it))),
    };
    Ok(StackView { state: record.stack.state, changing, problem, services })
}

impl Handler<ListServices> for StackActor {
    async fn handle(
        &mut self,
        _: ListServices,
        reply: Reply<StackView>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        cx.background(reply.send_when(view(self.hands.clone(), self.operation.is_some())));
        Ok(())
    }
}

impl Handler<StartServices> for StackActor {
    async fn handle(
        &mut self,
        _: StartServices,
        reply: Reply<StackView>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let (hands, me) = (self.hands.clone(), cx.me().clone());
        cx.background(reply.send_when(async move {
            let record = hands.family.load().await?;
            session::machine::admit_files(&record)?;
            match hands.read(&record).await? {
                Reading::Ready(_) => drop(hands.commit(StackChange::Wanted).await?),
                Reading::Unnamed => {
                    return Err(Code::InvalidRequest.error(
                        r#"the workspace names no services; put compose = "compose.yaml" in berth.toml"#,
                    ));
                }
                Reading::Unknown(_) | Reading::Refused(_) => {}
            }
            me.tell(Review { zeal: Zeal::Start });
            let is_late = me.call(AwaitServices {}).await?.is_late;
            view(hands, is_late).await
        }));
        Ok(())
    }
}

impl Handler<Prepare> for StackActor {
    async fn handle(
        &mut self,
        Prepare { record }: Prepare,
        reply: Reply<Option<StackNetwork>>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let (hands, me) = (self.hands.clone(), cx.me().clone());
        cx.background(async move {
            let network = hands.handle.network(&hands.site(&record)).await;
            if network != Ok(None) {
                // If this can't be stored, neither can the start.
                let _ = hands.commit(StackChange::Networked).await;
                me.tell(Review { zeal: Zeal::Retry });
            }
            // The session starts without it. Bringing the services up meets the same fault, and reports it.
            reply.ok(network.unwrap_or_default());
        });
        Ok(())
    }
}

impl Handler<ConnectService> for StackActor {
    async fn handle(
        &mut self,
        ConnectService { service, port }: ConnectService,
        reply: Reply<Connection>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let handle = self.hands.handle.clone();
        cx.background(reply.send_when(async move { handle.connect(&service, port).await }));
        Ok(())
    }
}

impl Handler<OpenLogs> for StackActor {
    async fn handle(
        &mut self,
        OpenLogs { request }: OpenLogs,
        reply: Reply<BoxStream<'static, Result<LogLine>>>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let handle = self.hands.handle.clone();
        cx.background(reply.send_when(async move { handle.logs(request).await }));
        Ok(())
    }
}

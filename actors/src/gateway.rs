//! `/gateway`: the only actor that touches the gateway containers.
//!
//! It keeps this build's gateway running while any container needs one, and never stops a gateway: one that
//! is no longer wanted exits after its last connection, and is then removed. What the engine has is the whole
//! record, so a first start, a crash and an upgrade take the same path.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures_util::StreamExt;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::{
    model::{Code, Error, Result},
    ports::{Engine, GatewaySurvey, Gateways},
    runtime::{Actor, Addr, Backoff, Context, Done, Handler, Reply, Task, message},
    settings::Settings,
};

/// The host's resolver settings change without an event.
const LOOK_INTERVAL: Duration = Duration::from_secs(30);
/// Lets a burst of starts share one look.
const LOOK_PAUSE: Duration = Duration::from_millis(100);
const RETRY: Backoff = Backoff { second: Duration::from_millis(100), ceiling: Duration::from_secs(3) };

/// The right to touch the gateway containers. Only this module can make one.
pub struct GatewayPermit(());

#[derive(Clone)]
pub struct Args {
    pub engine: Arc<dyn Engine>,
    pub settings: watch::Receiver<Arc<Settings>>,
    pub build: String,
}

pub struct Gateway {
    keeper: Keeper,
    seen: GatewaySurvey,
    problem: Option<Error>,
    failures: usize,
    keeping: Task,
}

message! {
    /// Answered once new connections are judged by the current settings.
    #[derive(Clone)]
    pub Publish {} -> Done
}

message! { Kept { seen: GatewaySurvey } -> () }
message! { Failed { error: Error } -> () }

#[derive(Debug, PartialEq)]
struct Plan {
    remove: Vec<String>,
    launch: bool,
}

fn plan(GatewaySurvey { gateways, has_clients }: &GatewaySurvey, build: &str) -> Plan {
    Plan {
        remove: gateways.iter().filter(|found| !found.running).map(|found| found.build.clone()).collect(),
        launch: *has_clients && !gateways.iter().any(|found| found.running && found.build == build),
    }
}

#[derive(Clone)]
struct Keeper {
    gateways: Arc<dyn Gateways>,
    settings: watch::Receiver<Arc<Settings>>,
    build: String,
}

impl Keeper {
    fn start_after(&self, delay: Duration, cx: &Context<Gateway>) -> Task {
        let (keeper, me) = (self.clone(), cx.me().clone());
        cx.task(async move {
            tokio::time::sleep(delay).await;
            let Err(error) = keeper.keep(me).await;
            Failed { error }
        })
    }

    async fn keep(self, me: Addr<Gateway>) -> Result<Infallible> {
        let mut changes = self.gateways.changes().ready_chunks(1024);
        let mut patience = LOOK_PAUSE;
        loop {
            self.gateways.publish(self.settings.clone()).await?;
            let seen = self.gateways.survey().await?;
            self.gateways.want(seen.has_clients).await?;
            let Plan { remove, launch } = plan(&seen, &self.build);
            for build in &remove {
                self.gateways.remove(build).await?;
            }
            if launch {
                self.gateways.launch().await?;
                tracing::info!(build = self.build, "started the gateway");
            }
            me.tell(Kept { seen });

            tokio::time::sleep(LOOK_PAUSE).await;
            // Docker tells of a death before its listing shows it, so news is followed by further looks.
            patience = LOOK_INTERVAL.min(patience * 3);
            if let Ok(news) = tokio::time::timeout(patience, changes.next()).await {
                patience = LOOK_PAUSE;
                let news =
                    news.ok_or_else(|| Code::DockerUnavailable.error("Docker closed its event stream"))?;
                news.into_iter().collect::<Result<()>>()?;
            }
        }
    }
}

impl Actor for Gateway {
    const KIND: &'static str = "gateway";
    type Args = Args;

    async fn start(Args { engine, settings, build }: Args, cx: &mut Context<Self>) -> Result<Self> {
        let keeper = Keeper { gateways: engine.gateways(GatewayPermit(())), settings, build };
        let keeping = keeper.start_after(Duration::ZERO, cx);
        Ok(Self { keeper, seen: GatewaySurvey::default(), problem: None, failures: 0, keeping })
    }

    fn status(&self) -> Value {
        json!({
            "needed": self.seen.has_clients,
            "containers": self.seen.gateways,
            "problem": self.problem.as_ref().map(|error| &error.message),
        })
    }
}

impl Handler<Publish> for Gateway {
    async fn handle(&mut self, _: Publish, reply: Reply<Done>, cx: &mut Context<Self>) -> Result<()> {
        let Keeper { gateways, settings, .. } = self.keeper.clone();
        cx.background(async move { reply.send(gateways.publish(settings).await.map(|()| Done {})) });
        Ok(())
    }
}

impl Handler<Kept> for Gateway {
    async fn handle(&mut self, Kept { seen }: Kept, _: Reply<()>, _: &mut Context<Self>) -> Result<()> {
        (self.seen, self.problem, self.failures) = (seen, None, 0);
        Ok(())
    }
}

impl Handler<Failed> for Gateway {
    async fn handle(&mut self, Failed { error }: Failed, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        // `/engine` reports an outage.
        if error.code != Code::DockerUnavailable && self.problem.as_ref() != Some(&error) {
            tracing::warn!(cause = %error, "the gateway can't be kept up");
        }
        self.problem = Some(error);
        self.failures += 1;
        self.keeping = self.keeper.start_after(RETRY.delay(self.failures), cx);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{model::ContainerId, ports::GatewaySighting};

    fn planned(has_clients: bool, gateways: &[(&str, bool)]) -> (Vec<String>, bool) {
        let sighting = |&(build, running): &(&str, bool)| GatewaySighting {
            id: ContainerId(build.into()),
            build: build.into(),
            running,
        };
        let Plan { remove, launch } =
            plan(&GatewaySurvey { gateways: gateways.iter().map(sighting).collect(), has_clients }, "new");
        (remove, launch)
    }

    #[test]
    fn a_gateway_is_launched_only_for_clients_and_removed_only_once_it_is_down() {
        assert_eq!(planned(false, &[]), (vec![], false));
        assert_eq!(planned(true, &[]), (vec![], true));
        assert_eq!(planned(true, &[("old", true)]), (vec![], true));
        assert_eq!(planned(true, &[("new", false)]), (vec!["new".into()], true));
        assert_eq!(planned(true, &[("old", false), ("new", true)]), (vec!["old".into()], false));
        assert_eq!(planned(false, &[("old", true), ("new", true)]), (vec![], false));
    }
}

//! `/`: starts the daemon's actors in order. When one of them uses up its budget, the daemon exits.

use std::sync::Arc;

use futures_util::future::try_join4;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::{
    api::Api,
    container,
    enforcer::{self, Enforcer},
    engine::{self, EngineActor},
    gateway::{self, Gateway, Publish},
    model::{Code, Result},
    pool::{self, Pool},
    ports::{Caches, ConfigSource, Database, Engine, Gate, Hooks, Records, SecretSource, Workspaces},
    previews::Previews,
    repos,
    runtime::{
        Actor, Addr, Context, Done, Fault, Handler, Policy, Reply, Route, Status, Vitals, message,
        public_message,
    },
    sessions::{self, Sessions},
    settings::{Host, Settings},
    store::Store,
    world::World,
};

/// Everything that the tree gets from outside.
#[derive(Clone)]
pub struct Outside {
    pub database: Arc<dyn Database>,
    pub records: Arc<dyn Records>,
    pub engine: Arc<dyn Engine>,
    pub workspaces: Arc<dyn Workspaces>,
    pub hooks: Arc<dyn Hooks>,
    pub secrets: Arc<dyn SecretSource>,
    pub caches: Arc<dyn Caches>,
    pub storage: Arc<dyn crate::ports::Storage>,
    pub timings: Arc<dyn crate::ports::Timings>,
    pub gate: Arc<dyn Gate>,
    pub entrance: Arc<dyn crate::ports::Entrance>,
    pub config: Arc<dyn ConfigSource>,
    pub settings: Settings,
    /// The `warm` of a profile that sets none.
    pub default_warm: usize,
    pub host: Host,
}

pub struct Root {
    world: Arc<World>,
    config: Arc<dyn ConfigSource>,
    settings: watch::Sender<Arc<Settings>>,
    sessions: Addr<Sessions>,
    api: Addr<Api>,
    gateway: Addr<Gateway>,
}

public_message! {
    /// List every actor, each parent before its children.
    "tree" ListTree {} -> Vec<Vitals>
}

public_message! {
    /// Reply once the store, the engine, the API and the session supervisor have each answered.
    "ping" Ping {} -> Done
}

public_message! {
    /// Read the config file again. If it is bad, the old config stays. Running containers keep their
    /// settings, but their new connections follow the new `network`.
    "reload" Reload {} -> Done
}

public_message! {
    /// Check the host and the config file as the daemon sees them, and say how to fix each finding.
    "doctor" Doctor {} -> Vec<crate::model::Finding>, within std::time::Duration::from_secs(180)
}

public_message! {
    /// Remove the standbys and stop the daemon. Sessions keep running.
    "stop" Stop {} -> Done
}

public_message! {
    /// Kill an actor, or make it panic, hang, fail a message or fail to start. Needs `chaos = true` in the config.
    "chaos" Chaos {
        /// As `berth tree` shows it.
        #[schemars(example = &"/store")]
        path: String,
        #[schemars(example = Fault::Kill)]
        fault: Fault,
    } -> Done
}

message! {
    /// Answered once every running container has been looked for and every live turn is followed again.
    pub AwaitAdoption {} -> ()
}

impl Actor for Root {
    const KIND: &'static str = "root";
    type Args = Outside;

    async fn start(outside: Outside, cx: &mut Context<Self>) -> Result<Self> {
        let store = cx.start::<Store>("store", Policy::PERMANENT, outside.database).await?;
        let engine_args = engine::Args { engine: outside.engine.clone(), sessions: cx.child("sessions") };
        let engine = cx.start::<EngineActor>("engine", Policy::PERMANENT, engine_args).await?;
        let (records, daemon_user) = (outside.records.clone(), outside.host.daemon_user);
        let repos_args = repos::Args { caches: outside.caches, records, daemon_user };
        let repos = cx.start("repos", Policy::PERMANENT, repos_args).await?;
        let settings = watch::Sender::new(Arc::new(outside.settings));
        let gateway_args = gateway::Args {
            engine: outside.engine.clone(),
            settings: settings.subscribe(),
            build: outside.host.build.clone(),
        };
        let gateway = cx.start("gateway", Policy::PERMANENT, gateway_args).await?;
        let world = Arc::new(World {
            store,
            engine,
            repos,
            pool: cx.child("pool"),
            enforcer: cx.child("enforcer"),
            turns: cx.child("turns"),
            storage: outside.storage,
            timings: outside.timings,
            records: outside.records,
            workspaces: outside.workspaces,
            hooks: outside.hooks,
            secrets: outside.secrets,
            stacks: crate::stack::Access::new(outside.engine.clone()),
            containers: container::Access::new(outside.engine),
            settings: settings.subscribe(),
            host: outside.host,
        });
        cx.start::<crate::turns::Turns>("turns", Policy::PERMANENT, world.clone()).await?;
        cx.start::<crate::disk::Disk>("disk", Policy::PERMANENT, world.clone()).await?;
        let sessions_args =
            sessions::Args { world: world.clone(), swept: Arc::default(), spared: Arc::default() };
        let sessions = cx.start("sessions", Policy::PERMANENT, sessions_args).await?;
        let pool_args = pool::Args {
            world: world.clone(),
            daemon: fastrand::u64(..),
            default_size: outside.default_warm,
            resized: watch::Sender::default(),
        };
        cx.start::<Pool>("pool", Policy::PERMANENT, pool_args).await?;
        let enforcer_args = enforcer::Args { world: world.clone(), ledger: Arc::default() };
        cx.start::<Enforcer>("enforcer", Policy::PERMANENT, enforcer_args).await?;
        cx.start::<Previews>("previews", Policy::PERMANENT, (world.clone(), outside.entrance)).await?;
        let api = cx.start("api", Policy::PERMANENT, outside.gate).await?;
        Ok(Self { world, config: outside.config, settings, sessions, api, gateway })
    }

    fn status(&self) -> Value {
        json!({
            "version": env!("CARGO_PKG_VERSION"),
            "build": self.world.host.build,
            "pid": std::process::id(),
            "tasks": tokio::runtime::Handle::current().metrics().num_alive_tasks(),
            "chaos": self.world.settings().chaos,
        })
    }

    fn routes() -> Vec<Route<Self>> {
        vec![
            Route::to::<ListTree>(),
            Route::to::<Ping>(),
            Route::to::<Reload>(),
            Route::to::<Doctor>(),
            Route::to::<Stop>(),
            Route::to::<Chaos>(),
        ]
    }
}

impl Handler<ListTree> for Root {
    async fn handle(&mut self, _: ListTree, reply: Reply<Vec<Vitals>>, cx: &mut Context<Self>) -> Result<()> {
        reply.ok(cx.book().tree());
        Ok(())
    }
}

impl Handler<Ping> for Root {
    async fn handle(&mut self, _: Ping, reply: Reply<Done>, cx: &mut Context<Self>) -> Result<()> {
        let (world, sessions, api) = (self.world.clone(), self.sessions.clone(), self.api.clone());
        cx.background(reply.send_when(async move {
            let (store, engine) = (world.store.insist(Status {}), world.engine.insist(Status {}));
            try_join4(store, engine, sessions.insist(Status {}), api.insist(Status {})).await?;
            Ok(Done {})
        }));
        Ok(())
    }
}

impl Handler<Reload> for Root {
    async fn handle(&mut self, _: Reload, reply: Reply<Done>, cx: &mut Context<Self>) -> Result<()> {
        let loaded = self.config.load().await;
        match &loaded {
            Ok(_) => tracing::info!("reloaded the config"),
            Err(error) => tracing::error!(cause = %error, "kept the old config"),
        }
        let replaced = loaded.map(|settings| self.settings.send_replace(Arc::new(settings)));
        let gateway = self.gateway.clone();
        cx.background(async move {
            reply.send(match replaced {
                Ok(_) => gateway.insist(Publish {}).await,
                Err(error) => Err(error),
            });
        });
        Ok(())
    }
}

impl Handler<Doctor> for Root {
    async fn handle(
        &mut self,
        _: Doctor,
        reply: Reply<Vec<crate::model::Finding>>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let config = self.config.clone();
        cx.background(reply.send_when(async move { Ok(config.examine().await) }));
        Ok(())
    }
}

impl Handler<Stop> for Root {
    async fn handle(&mut self, _: Stop, reply: Reply<Done>, cx: &mut Context<Self>) -> Result<()> {
        // Standbys would hold their memory for nobody. Any that are left go at the next start.
        if let Err(error) = self.world.pool.call(pool::Close {}).await {
            tracing::warn!(cause = %error, "some standbys are left behind");
        }
        reply.ok(Done {});
        cx.finish();
        Ok(())
    }
}

impl Handler<Chaos> for Root {
    async fn handle(&mut self, chaos: Chaos, reply: Reply<Done>, cx: &mut Context<Self>) -> Result<()> {
        if !self.world.settings().chaos {
            let refusal =
                "faults are refused; set `chaos = true` in the config and run `berth send / reload`";
            reply.send(Err(Code::PermissionDenied.error(refusal)));
            return Ok(());
        }
        // Finding a session's actor waits for `/sessions`, which may be hung.
        let book = cx.book().clone();
        cx.background(async move {
            match sessions::locate(&book, &chaos.path).await {
                Ok(actor) => {
                    reply.ok(Done {});
                    actor.inject(chaos.fault);
                }
                Err(error) => reply.send(Err(error)),
            }
        });
        Ok(())
    }
}

impl Handler<AwaitAdoption> for Root {
    async fn handle(&mut self, _: AwaitAdoption, reply: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        let (engine, sessions) = (self.world.engine.clone(), self.sessions.clone());
        cx.background(reply.send_when(async move {
            // An outage is no reason to hold the daemon back: turns are adopted without Docker.
            let _ = engine.insist(engine::Check {}).await;
            sessions.insist(sessions::AwaitAdoption {}).await
        }));
        Ok(())
    }
}

//! `/enforcer/meter`: takes samples of memory, by asking the engine.

use serde_json::{Value, json};

use crate::{
    engine::{EngineActor, Weigh},
    model::Result,
    ports::Sample,
    runtime::{Actor, Addr, Context, Handler, Reply, Route, public_message},
};

pub struct Meter {
    engine: Addr<EngineActor>,
    samples: u64,
}

public_message! {
    /// Measure the host and each container now. Nothing is reclaimed because of it.
    "measure" Measure {} -> Sample
}

impl Actor for Meter {
    const KIND: &'static str = "meter";
    type Args = Addr<EngineActor>;

    async fn start(engine: Self::Args, _: &mut Context<Self>) -> Result<Self> {
        Ok(Self { engine, samples: 0 })
    }

    fn status(&self) -> Value {
        json!({ "samples": self.samples })
    }

    fn routes() -> Vec<Route<Self>> {
        vec![Route::to::<Measure>()]
    }
}

impl Handler<Measure> for Meter {
    async fn handle(&mut self, _: Measure, reply: Reply<Sample>, cx: &mut Context<Self>) -> Result<()> {
        self.samples += 1;
        let engine = self.engine.clone();
        cx.background(reply.send_when(async move { engine.insist(Weigh {}).await }));
        Ok(())
    }
}

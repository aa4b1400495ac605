//! `/api`: accepts connections on the control socket. The socket and the connections already accepted
//! belong to the process, so a restart here delays new clients for a moment and cuts nobody off.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::{
    model::Result,
    ports::Gate,
    runtime::{Actor, Context, Handler, Reply, Task, message},
};

pub struct Api {
    gate: Arc<dyn Gate>,
    _accepting: Task,
}

message! {
    AcceptEnded { result: Result<()> } -> ()
}

impl Actor for Api {
    const KIND: &'static str = "api";
    type Args = Arc<dyn Gate>;

    async fn start(gate: Self::Args, cx: &mut Context<Self>) -> Result<Self> {
        let (serving, book) = (gate.clone(), cx.book().clone());
        Ok(Self {
            gate,
            _accepting: cx.task(async move { AcceptEnded { result: serving.serve(book).await } }),
        })
    }

    fn status(&self) -> Value {
        json!({ "connections": self.gate.connections() })
    }
}

impl Handler<AcceptEnded> for Api {
    async fn handle(&mut self, ended: AcceptEnded, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        cx.finish();
        ended.result
    }
}

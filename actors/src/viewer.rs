//! `/sessions/<id>/viewers/<n>`: one client's view of a transcript.
//!
//! It reads the database at the client's own pace, a page at a time, so a slow client delays nobody and
//! holds two pages at most. It has no way to affect the session.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};

use crate::{
    model::{Result, SessionId},
    ports::{Page, Records},
    runtime::{Actor, Context, Handler, Reply, Task, message},
};

/// A channel that closes without `End` was cut, and its client should resume from where it is.
#[derive(Debug)]
pub enum Frame {
    Events(Page),
    End,
}

#[derive(Clone)]
pub struct Args {
    pub records: Arc<dyn Records>,
    pub session: SessionId,
    pub since: u64,
    pub follow: bool,
    /// The transcript's last number.
    pub head: watch::Receiver<u64>,
    pub client: mpsc::Sender<Frame>,
}

pub struct Viewer {
    follow: bool,
    sent: Arc<AtomicU64>,
    head: watch::Receiver<u64>,
    _feed: Task,
}

message! { Ended { result: Result<()> } -> () }

impl Actor for Viewer {
    const KIND: &'static str = "viewer";
    type Args = Args;

    async fn start(args: Args, cx: &mut Context<Self>) -> Result<Self> {
        let sent = Arc::new(AtomicU64::new(args.since));
        let (follow, head, client, cursor) =
            (args.follow, args.head.clone(), args.client.clone(), sent.clone());
        let feed = cx.task(async move {
            tokio::select! {
                biased;
                result = feed(args, &cursor) => Ended { result },
                () = client.closed() => Ended { result: Ok(()) },
            }
        });
        Ok(Self { follow, sent, head, _feed: feed })
    }

    fn status(&self) -> Value {
        let sent = self.sent.load(Ordering::Relaxed);
        json!({ "follow": self.follow, "sent": sent, "behind": self.head.borrow().saturating_sub(sent) })
    }
}

async fn feed(
    Args { records, session, since, follow, mut head, client }: Args,
    sent: &AtomicU64,
) -> Result<()> {
    let (mut cursor, last) = (since, if follow { u64::MAX } else { *head.borrow() });
    while cursor < last {
        let Ok(room) = client.reserve().await else { return Ok(()) };
        if head.wait_for(|&head| head > cursor).await.is_err() {
            return Ok(());
        }
        // No events means that the session has just been removed.
        let Some(page) = records.events(&session, cursor).await? else { return Ok(()) };
        cursor = page.last_seq;
        sent.store(cursor, Ordering::Relaxed);
        room.send(Frame::Events(page));
    }
    let _ = client.send(Frame::End).await;
    Ok(())
}

impl Handler<Ended> for Viewer {
    async fn handle(&mut self, ended: Ended, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        cx.finish();
        ended.result
    }
}

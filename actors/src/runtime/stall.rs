//! Tells a hung handler from one that waits for another actor. It costs nothing while an actor is idle.

use std::{cell::Cell, future::Future, pin::pin, time::Duration};

use crate::model::{Code, Result};

#[derive(Clone, Copy, Default, PartialEq)]
struct Waits {
    begun: u64,
    ended: u64,
}

tokio::task_local! {
    static WAITS: Cell<Waits>;
}

/// Fails if `work` spends a whole `limit` neither finishing nor waiting for another actor.
pub(super) async fn watch<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let watched = async {
        let mut work = pin!(work);
        loop {
            let before = WAITS.with(Cell::get);
            if let Ok(result) = tokio::time::timeout(limit, &mut work).await {
                return result;
            }
            if before.begun == before.ended && before == WAITS.with(Cell::get) {
                return Err(Code::Timeout.error(format_args!("hung for {limit:?}")));
            }
        }
    };
    WAITS.scope(Cell::default(), watched).await
}

/// Marks `wait` as a wait for another actor, which is watched in its own right.
pub(super) async fn excused<T>(wait: impl Future<Output = T>) -> T {
    struct Excuse;
    impl Drop for Excuse {
        fn drop(&mut self) {
            count(|waits| waits.ended += 1);
        }
    }
    count(|waits| waits.begun += 1);
    let _excuse = Excuse;
    wait.await
}

fn count(change: impl FnOnce(&mut Waits)) {
    // Callers outside any actor have nothing to count.
    let _ = WAITS.try_with(|cell| {
        let mut waits = cell.get();
        change(&mut waits);
        cell.set(waits);
    });
}

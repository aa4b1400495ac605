//! Ctrl-C detaches from a turn and leaves it running.

use std::thread;

use berth_actors::model::{Code, Result};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};

use super::{console::Console, exit};

pub struct CtrlC(watch::Sender<String>);

impl CtrlC {
    /// Listens on a thread of its own, so that it works while a stalled reader blocks the output.
    pub fn catch(console: Console, farewell: impl Into<String>) -> Result<Self> {
        let failed = |error| Code::Internal.error(format_args!("can't listen for Ctrl-C: {error}"));
        let runtime = super::runtime()?;
        let interrupts = {
            let _inside = runtime.enter();
            signal(SignalKind::interrupt())
        };
        let (sender, farewell) = watch::channel(farewell.into());
        let mut interrupts = interrupts.map_err(failed)?;
        let listen = move || {
            runtime.block_on(interrupts.recv());
            if !console.json {
                console.print_aside("\n");
            }
            console.note(&*farewell.borrow());
            std::process::exit(exit::INTERRUPTED.into())
        };
        thread::Builder::new().spawn(listen).map_err(failed)?;
        Ok(Self(sender))
    }

    pub fn will_say(&self, farewell: String) {
        self.0.send_replace(farewell);
    }
}

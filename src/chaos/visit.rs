//! One session from its opening to its removal, as a careful script would drive it: each request has a key
//! or is harmless twice, and is repeated until it is answered.

use std::{fs, path::Path, time::Duration};

use berth_actors::{
    model::{Code, Event, EventKind, Outcome, Ownership, Result, SessionId},
    runtime::Public,
    session::{Archive, Interrupt, Prompt, Remove, Restart, SessionView, Settle, Sleep, Unarchive},
    sessions::{self, Open},
};

use super::{
    check::{self, Account, Property, Sent},
    script::{Agent, MARKS, Script},
    trial::Trial,
};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Source {
    Empty,
    Repo,
    Borrowed,
}

pub struct Visit<'a> {
    trial: &'a Trial,
    pub id: SessionId,
    pub agent: Agent,
    ownership: Ownership,
    sent: Vec<Sent>,
    /// Pieced together over many connections.
    seen: Vec<Event>,
    /// Whether a viewer is attached while it waits, which keeps a session from being reclaimed.
    pub follows: bool,
}

fn marks_in(directory: &Path) -> Vec<String> {
    fs::read_to_string(directory.join(MARKS)).unwrap_or_default().lines().map(Into::into).collect()
}

/// Whether the turn has ended, and whatever it left in the background too.
fn is_over(sent: &Sent, events: &[Event]) -> bool {
    let mut kinds = events.iter().map(|event| &event.kind);
    match kinds.find(|kind| matches!(kind, EventKind::TurnFinished { turn, .. } if *turn == sent.turn)) {
        Some(EventKind::TurnFinished { outcome: Outcome::Completed, .. }) if sent.script.wakes_later => kinds
            .any(|kind| {
                matches!(
                    kind,
                    EventKind::TurnFinished { .. } | EventKind::Asleep { .. } | EventKind::Failed { .. }
                )
            }),
        finished => finished.is_some(),
    }
}

impl<'a> Visit<'a> {
    pub async fn open(trial: &'a Trial, source: Source, agent: Agent) -> Result<Self> {
        let (rig, key) = (&trial.rig, format!("open-{}", trial.next_number()));
        let open = Open {
            agent: Some(agent.name().into()),
            repo: (source == Source::Repo).then(|| rig.origin.display().to_string()),
            dir: (source == Source::Borrowed).then(|| rig.lent.clone()),
            key: Some(key.clone()),
            ..Open::default()
        };
        // Memory may be short, and the session of an attempt that failed may still be on its way out.
        let passing = [Code::LimitExceeded, Code::UnknownSession];
        let view = trial.insist(&key, &passing, async || rig.api.ask(sessions::PATH, &open).await).await?;
        trial.note(format_args!("{} opened by {key}: {source:?}, {agent:?}", view.id));
        trial.sessions.update(|sessions| sessions + 1);
        let (id, ownership) = (view.id, view.lease.ownership);
        Ok(Self { trial, id, agent, ownership, sent: Vec::new(), seen: Vec::new(), follows: true })
    }

    async fn ask<M: Public>(&self, message: M, passing: &[Code]) -> Result<M::Reply> {
        let (what, path) = (format!("{} {}", self.id, M::NAME), format!("{}/{}", sessions::PATH, self.id));
        self.trial.note(&what);
        self.trial.insist(what, passing, async || self.trial.rig.api.ask(&path, &message).await).await
    }

    /// Gives whether it was done, and not refused for one of these reasons.
    async fn try_to<M: Public>(&self, message: M, refusals: &[Code]) -> Result<bool> {
        match self.ask(message, &[]).await {
            Err(error) if refusals.contains(&error.code) => Ok(false),
            result => result.map(|_| true),
        }
    }

    pub async fn prompt(&mut self, bursts: u32, wakes_later: bool) -> Result<()> {
        let script = Script { key: format!("k{}", self.trial.next_number()), bursts, wakes_later };
        let text = script.text(self.agent, self.ownership == Ownership::Managed);
        let prompt = Prompt { text, key: Some(script.key.clone()) };
        let turn = loop {
            match self.ask(prompt.clone(), &[]).await {
                Err(error) if error.code == Code::SessionArchived => self.unarchive().await?,
                // The checker says whether it had reason to fail.
                Err(error) if error.code == Code::SessionFailed => {
                    self.try_to(Restart {}, &[Code::SessionFailed]).await?;
                }
                accepted => break accepted?.turn,
            }
        };
        self.trial.note(format_args!("{} accepted {} as turn {turn}", self.id, script.key));
        self.trial.turns.update(|turns| turns + 1);
        self.sent.push(Sent { script, turn, interrupted: false });
        Ok(())
    }

    /// Of the latest prompt.
    pub async fn interrupt(&mut self) -> Result<()> {
        let Some(sent) = self.sent.last_mut() else { return Ok(()) };
        sent.interrupted = true;
        let turn = Some(sent.turn);
        self.ask(Interrupt { turn }, &[]).await.map(drop)
    }

    async fn read_until(&mut self, what: &str, enough: impl Fn(&[Event]) -> bool) -> Result<()> {
        let Self { trial, id, seen, follows, .. } = self;
        while !enough(seen) {
            let read = async || trial.rig.api.read_on(id, *follows, seen, &enough).await;
            trial.insist(format!("{id} {what}"), &[], read).await?;
            if !enough(seen) {
                let _wait = trial.wait_for(format_args!("{id} {what}"));
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        }
        Ok(())
    }

    /// Waits until the latest prompt's turn has printed something, or has ended.
    pub async fn await_output(&mut self) -> Result<()> {
        let Some(sent) = self.sent.last().cloned() else { return Ok(()) };
        let is_output =
            |event: &Event| matches!(event.kind, EventKind::Output { turn, .. } if turn == sent.turn);
        self.read_until("awaits output", |seen| seen.iter().any(is_output) || is_over(&sent, seen)).await
    }

    /// Waits until the latest prompt's own turn has ended.
    pub async fn await_result(&mut self) -> Result<()> {
        let Some(mut sent) = self.sent.last().cloned() else { return Ok(()) };
        sent.script.wakes_later = false;
        self.read_until("awaits a result", |seen| is_over(&sent, seen)).await
    }

    pub async fn await_idle(&mut self) -> Result<()> {
        let sent = self.sent.clone();
        self.read_until("awaits the end of its turns", |seen| sent.iter().all(|sent| is_over(sent, seen)))
            .await
    }

    /// It must agree.
    pub async fn sleep(&mut self) -> Result<()> {
        self.await_idle().await?;
        self.ask(Sleep {}, &[Code::SessionBusy]).await.map(drop)
    }

    pub async fn archive(&mut self) -> Result<()> {
        self.await_idle().await?;
        self.ask(Archive {}, &[Code::SessionBusy]).await.map(drop)
    }

    pub async fn unarchive(&self) -> Result<()> {
        self.ask(Unarchive {}, &[Code::SessionBusy]).await.map(drop)
    }

    /// If it is busy it must refuse, and go on as it was.
    pub async fn try_to_sleep(&self) -> Result<()> {
        self.try_to(Sleep {}, &[Code::SessionBusy]).await.map(drop)
    }

    pub async fn try_to_archive(&self) -> Result<()> {
        self.try_to(Archive {}, &[Code::SessionBusy]).await.map(drop)
    }

    /// Only once it holds unsaved work, which it must then refuse to give up.
    pub async fn try_to_remove(&self) -> Result<()> {
        let has_worked =
            |event: &Event| matches!(event.kind, EventKind::TurnFinished { outcome: Outcome::Completed, .. });
        if self.ownership == Ownership::Managed
            && self.seen.iter().any(has_worked)
            && self.try_to(Remove { discard: false }, &[Code::SessionBusy, Code::UnsavedWork]).await?
        {
            let detail = "it was removed with unsaved work, and nobody said discard";
            self.trial.report([Property::Work.broken(Some(&self.id), detail)]);
        }
        Ok(())
    }

    pub async fn settle(&self) -> Result<SessionView> {
        self.ask(Settle {}, &[]).await
    }

    /// Holds the session's whole life against what was asked of it.
    pub async fn audit(&mut self) -> Result<()> {
        self.await_idle().await?;
        self.unarchive().await?;
        let view = self.settle().await?;
        let (trial, id, mut transcript) = (self.trial, &self.id, Vec::new());
        let read = async || trial.rig.api.read_on(id, false, &mut transcript, |_| false).await;
        trial.insist(format!("{id} reads its transcript"), &[], read).await?;
        let account = Account {
            id: id.clone(),
            sent: self.sent.clone(),
            seen: self.seen.clone(),
            transcript,
            home_marks: marks_in(&trial.rig.state.home(id)),
            workspace_marks: (self.ownership == Ownership::Managed).then(|| marks_in(&view.lease.root)),
        };
        trial.reclaims.update(|reclaims| reclaims + account.reclaims());
        let violations = check::session(&account, &trial.targets.borrow());
        if !violations.is_empty() {
            for event in account.transcript {
                trial.note(format_args!("{id} has {}", serde_json::json!(event)));
            }
        }
        trial.report(violations);
        Ok(())
    }

    pub async fn remove(&self) -> Result<()> {
        // An attempt whose reply was lost may have done it.
        self.try_to(Remove { discard: true }, &[Code::UnknownSession]).await.map(drop)
    }
}

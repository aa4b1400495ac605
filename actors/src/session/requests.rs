//! Requests that use a session: prompts, commands and viewers.

use super::{
    Accepted, Answer, Attach, Attached, AwaitStage, Change, Exec, ForgetConversation, Interrupt, Interrupted,
    Prompt, Session, SessionView, Settle, Show, Unarchive, VIEWERS, Wake, Watch, waiters::Need,
};
use crate::{
    container::{PassAnswer, Target},
    engine::Check,
    limits,
    model::{Code, Decision, Phase, PostTurnStage, Result},
    protocol::{AnswerRequest, ExecOutput},
    runtime::{Context, Done, Handler, Policy, Reply},
    store::Enqueue,
    viewer::{self, Viewer},
};

impl Handler<Show> for Session {
    async fn handle(&mut self, _: Show, reply: Reply<SessionView>, _: &mut Context<Self>) -> Result<()> {
        reply.ok(self.view());
        Ok(())
    }
}

impl Prompt {
    /// The checks that need no session, so that a client can make them before it opens one.
    pub fn check(&self) -> Result<()> {
        if self.text.len() > limits::PROMPT_BYTES {
            return Err(Code::LimitExceeded
                .error("the prompt is over the limit of 8 MiB; put the bulk of it in a file"));
        }
        if self.text.trim().is_empty() {
            return Err(Code::InvalidRequest.error("the prompt is empty; say what the agent should do"));
        }
        self.key.as_deref().map_or(Ok(()), limits::check_key)
    }
}

impl Session {
    async fn enqueue(&mut self, prompt: Prompt, cx: &mut Context<Self>) -> Result<Accepted> {
        prompt.check()?;
        let key = prompt.key.unwrap_or_else(limits::random_key);
        let enqueue = Enqueue { id: self.family.id.clone(), key, text: prompt.text.into() };
        let (record, accepted) = self.family.world.store.insist(enqueue).await?;
        self.observe(record, cx);
        Ok(accepted)
    }
}

impl Handler<Prompt> for Session {
    async fn handle(&mut self, prompt: Prompt, reply: Reply<Accepted>, cx: &mut Context<Self>) -> Result<()> {
        reply.send(self.enqueue(prompt, cx).await);
        Ok(())
    }
}

impl Handler<Interrupt> for Session {
    async fn handle(
        &mut self,
        interrupt: Interrupt,
        reply: Reply<Interrupted>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        if let (None, true, Some(target)) =
            (interrupt.turn, self.record.is_installing(), Target::of(&self.record))
        {
            self.interrupt_install(target, reply, cx);
            return Ok(());
        }
        let mut pending = self.record.pending.iter().map(|pending| pending.number);
        let turn = pending.find(|&number| interrupt.turn.is_none_or(|turn| turn == number));
        let interrupted = Interrupted { turn, seq: self.record.last_seq };
        match turn {
            Some(turn) => reply.send(self.commit(Change::Interrupt { turn }, cx).await.map(|()| interrupted)),
            None => reply.ok(interrupted),
        }
        Ok(())
    }
}

impl Handler<Answer> for Session {
    async fn handle(
        &mut self,
        Answer { id, decision }: Answer,
        reply: Reply<Done>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let is_pending = self.record.requests.iter().any(|request| request.id == id);
        match Target::of(&self.record).filter(|_| is_pending) {
            _ if decision == Decision::Withdrawn => {
                reply.send(Err(Code::InvalidRequest.error("answer with allow or deny")))
            }
            Some(target) => {
                let (container, pass) = (
                    self.family.container.clone(),
                    PassAnswer { target, answer: AnswerRequest { id, decision } },
                );
                cx.background(reply.send_when(async move { container.insist(pass).await }));
            }
            None => reply.send(Err(Code::InvalidRequest.error(format_args!(
                "no request {id:.80?} is waiting; `berth show {}` lists those that are",
                self.family.id
            )))),
        }
        Ok(())
    }
}

impl Handler<ForgetConversation> for Session {
    async fn handle(
        &mut self,
        _: ForgetConversation,
        reply: Reply<Done>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        reply.send(self.commit(Change::ForgetConversation, cx).await.map(|()| Done {}));
        Ok(())
    }
}

impl Handler<Wake> for Session {
    async fn handle(&mut self, _: Wake, reply: Reply<SessionView>, cx: &mut Context<Self>) -> Result<()> {
        self.await_container(Need::Ready(reply), 0, cx);
        Ok(())
    }
}

impl Handler<Settle> for Session {
    async fn handle(&mut self, _: Settle, reply: Reply<SessionView>, cx: &mut Context<Self>) -> Result<()> {
        self.handle(AwaitStage { stage: PostTurnStage::Command }, reply, cx).await
    }
}

impl Handler<AwaitStage> for Session {
    async fn handle(
        &mut self,
        AwaitStage { stage }: AwaitStage,
        reply: Reply<SessionView>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        self.waiters.settling.push((stage, reply));
        self.advance(cx);
        Ok(())
    }
}

impl Session {
    async fn begin_unarchiving(&mut self, cx: &mut Context<Self>) -> Result<()> {
        match self.record.phase {
            Phase::Archived => self.family.world.engine.insist(Check {}).await.map(drop)?,
            Phase::Archiving => {
                return Err(
                    Code::SessionBusy.error("the session is still being archived; try again in a moment")
                );
            }
            _ => {}
        }
        self.commit(Change::Unarchive, cx).await
    }
}

impl Handler<Unarchive> for Session {
    async fn handle(
        &mut self,
        _: Unarchive,
        reply: Reply<SessionView>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        match self.begin_unarchiving(cx).await {
            Ok(()) => self.waiters.restoration.push(reply),
            Err(refusal) => reply.send(Err(refusal)),
        }
        self.advance(cx);
        Ok(())
    }
}

impl Handler<Exec> for Session {
    async fn handle(&mut self, exec: Exec, reply: Reply<ExecOutput>, cx: &mut Context<Self>) -> Result<()> {
        if exec.argv.is_empty() {
            reply.send(Err(Code::InvalidRequest.error("argv is empty; name the program to run")));
        } else {
            self.await_container(Need::Exec(exec, reply), 0, cx);
        }
        Ok(())
    }
}

impl Handler<Attach> for Session {
    async fn handle(&mut self, _: Attach, reply: Reply<Attached>, cx: &mut Context<Self>) -> Result<()> {
        self.await_container(Need::Attach(reply), 0, cx);
        Ok(())
    }
}

impl Handler<Watch> for Session {
    async fn handle(
        &mut self,
        Watch { since, follow, client }: Watch,
        reply: Reply<()>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        self.viewers_started += 1;
        let (records, session) = (self.family.world.records.clone(), self.family.id.clone());
        let args = viewer::Args { records, session, since, follow, head: self.head.subscribe(), client };
        cx.spawn::<Viewer>(&format!("{VIEWERS}{}", self.viewers_started), Policy::TEMPORARY, args).await?;
        reply.ok(());
        Ok(())
    }
}

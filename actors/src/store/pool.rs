//! What the pool stores.

use std::sync::Arc;

use super::{Store, edit, name_taken};
use crate::{
    model::{Claimant, Name, RepoUse, Result, SessionId, SessionRecord},
    runtime::{Context, Handler, Reply, message},
};

message! {
    /// A repeated key gives the session that it opened the first time.
    #[derive(Clone)]
    pub ClaimStandby { id: SessionId, claimant: Claimant } -> Arc<SessionRecord>
}

message! {
    #[derive(Clone)]
    pub LoadRepoUses {} -> Vec<RepoUse>
}

message! {
    /// Repeats a claim that the database has lost. The name is left out if it has been taken.
    #[derive(Clone)]
    pub RecoverClaim { id: SessionId, agent: Option<String>, name: Option<Name> } -> ()
}

message! { pub SaveRepoUses { uses: Vec<RepoUse> } -> () }

impl Handler<ClaimStandby> for Store {
    async fn handle(
        &mut self,
        ClaimStandby { id, claimant }: ClaimStandby,
        reply: Reply<Arc<SessionRecord>>,
        _: &mut Context<Self>,
    ) -> Result<()> {
        let claimed = self.write(move |tx| {
            if let Some(earlier) = tx.opened_with(&claimant.key)? {
                return Ok(Arc::new(earlier));
            }
            if let Some(name) = &claimant.name
                && tx.is_name_taken(name)?
            {
                return Err(name_taken(name));
            }
            let (record, ()) = edit(tx, &id, |draft| draft.claim(claimant))?;
            tx.rename(&record)?;
            Ok(record)
        });
        reply.send(claimed.await);
        Ok(())
    }
}

impl Handler<RecoverClaim> for Store {
    async fn handle(
        &mut self,
        RecoverClaim { id, agent, name }: RecoverClaim,
        reply: Reply<()>,
        _: &mut Context<Self>,
    ) -> Result<()> {
        let recovered = self.write(move |tx| {
            let name = match name {
                Some(name) if !tx.is_name_taken(&name)? => Some(name),
                _ => None,
            };
            let (record, ()) = edit(tx, &id, |draft| draft.recover_claim(agent, name))?;
            tx.rename(&record)
        });
        reply.send(recovered.await);
        Ok(())
    }
}

impl Handler<LoadRepoUses> for Store {
    async fn handle(
        &mut self,
        _: LoadRepoUses,
        reply: Reply<Vec<RepoUse>>,
        _: &mut Context<Self>,
    ) -> Result<()> {
        reply.send(self.transact(|tx| tx.repo_uses()).await);
        Ok(())
    }
}

impl Handler<SaveRepoUses> for Store {
    async fn handle(&mut self, save: SaveRepoUses, reply: Reply<()>, _: &mut Context<Self>) -> Result<()> {
        reply.send(self.write(move |tx| tx.replace_repo_uses(&save.uses)).await);
        Ok(())
    }
}

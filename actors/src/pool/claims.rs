//! Hands standbys out. A claim costs one transaction, and asks nothing of Docker.

use super::{
    Claim, Claimed, Pool, Stage,
    policy::{self, Offer},
};
use crate::{
    model::{Claimant, Code, Result, SessionId},
    runtime::{Context, Handler, Reply},
    store::ClaimStandby,
};

impl Pool {
    /// Answers each claim that has nothing more to wait for, in the order they came.
    pub(super) async fn serve_claims(&mut self, cx: &mut Context<Self>) -> Result<()> {
        for (claim, reply) in std::mem::take(&mut self.waiting) {
            let kind = claim.recipe.kind();
            let is_rival = |other: &Claim| other.stamp == claim.stamp && other.recipe.kind() == kind;
            let ahead = self.waiting.iter().filter(|(other, _)| is_rival(other)).count();
            match policy::offer(&self.slots, &kind, claim.stamp, ahead) {
                _ if reply.is_abandoned() => {}
                Offer::Take(id) => reply.send(self.hand_over(id, claim.claimant, cx).await.map(Some)),
                Offer::Wait => self.waiting.push((claim, reply)),
                Offer::Cold => {
                    self.misses += 1;
                    reply.ok(None);
                }
            }
        }
        Ok(())
    }

    async fn hand_over(
        &mut self,
        id: SessionId,
        claimant: Claimant,
        cx: &mut Context<Self>,
    ) -> Result<Claimed> {
        let claimed = self.args.world.store.insist(ClaimStandby { id: id.clone(), claimant }).await;
        self.hush(cx);
        let record = claimed.inspect_err(|error| {
            // The transaction may yet have gone through. Retiring finds that out, and harms no session.
            if let Some(slot) = self.slot(&id).filter(|_| error.code != Code::NameTaken) {
                slot.condemned = true;
            }
        })?;
        // A repeated key gives the session that it opened the first time, and the standby stays.
        let Some(slot) = (record.id == id).then(|| self.forget(&id, cx)).flatten() else {
            return Ok(Claimed { record, is_ready: false });
        };
        self.hits += 1;
        if let Some(demand) = self.demand(&slot.kind) {
            demand.forgive();
        }
        // Its services start only now.
        let is_ready = slot.stage == Stage::Ready && !record.stack.has_network;
        Ok(Claimed { record, is_ready })
    }
}

impl Handler<Claim> for Pool {
    async fn handle(
        &mut self,
        claim: Claim,
        reply: Reply<Option<Claimed>>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        let (recipe, stamp) = (claim.recipe.clone(), claim.stamp);
        self.waiting.push((claim, reply));
        self.serve_claims(cx).await?;
        self.hush(cx);
        self.note_use(recipe, stamp);
        self.settle(cx).await
    }
}

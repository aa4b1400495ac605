//! What sessions, the pool and users ask of the enforcer.

use super::{
    Admit, AwaitRoom, Budget, Enforcer, EnforcerView, Gauge, Level, Plan, Report, SampleNow, SetBudget,
    TurnEnded, View, meter::Measure, reclaim::Rehearse,
};
use crate::{
    model::Result,
    runtime::{Context, Handler, Reply},
};

impl Handler<TurnEnded> for Enforcer {
    async fn handle(&mut self, _: TurnEnded, _: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        // Well under the line a pass would do nothing, and a sample for every turn is not free.
        if matches!(self.level(), Some(Level::Warning | Level::Over)) {
            self.sample_soon(cx);
        }
        Ok(())
    }
}

impl Handler<Admit> for Enforcer {
    async fn handle(&mut self, _: Admit, reply: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        if self.refusal.is_none() {
            reply.ok(());
        } else {
            // Memory may have been freed since, so nobody is refused on an old sample.
            self.openers.push((self.samples, reply));
            self.sample_soon(cx);
        }
        Ok(())
    }
}

impl Handler<AwaitRoom> for Enforcer {
    async fn handle(&mut self, _: AwaitRoom, reply: Reply<()>, _: &mut Context<Self>) -> Result<()> {
        if self.has_room() {
            reply.ok(());
        } else {
            self.warmers.retain(|earlier| !earlier.is_abandoned());
            self.warmers.push(reply);
        }
        Ok(())
    }
}

impl Handler<View> for Enforcer {
    async fn handle(&mut self, _: View, reply: Reply<EnforcerView>, _: &mut Context<Self>) -> Result<()> {
        reply.ok(self.view());
        Ok(())
    }
}

impl Handler<SampleNow> for Enforcer {
    async fn handle(
        &mut self,
        _: SampleNow,
        reply: Reply<EnforcerView>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        self.askers.push((self.samples, reply));
        self.sample_soon(cx);
        Ok(())
    }
}

impl Handler<SetBudget> for Enforcer {
    async fn handle(
        &mut self,
        set: SetBudget,
        reply: Reply<EnforcerView>,
        cx: &mut Context<Self>,
    ) -> Result<()> {
        match set.size.map(Budget::bytes).transpose() {
            Ok(budget) => {
                self.ledger().budget = budget.map(|bytes| (bytes, self.args.world.settings()));
                self.askers.push((self.samples, reply));
                // A pass may be working towards the old line.
                self.sample(cx);
            }
            Err(error) => reply.send(Err(error)),
        }
        Ok(())
    }
}

impl Handler<Plan> for Enforcer {
    async fn handle(&mut self, plan: Plan, reply: Reply<Report>, cx: &mut Context<Self>) -> Result<()> {
        let (meter, reclaim, current) = (self.meter.clone(), self.reclaim.clone(), self.budget());
        cx.background(reply.send_when(async move {
            let budget = plan.budget.map(Budget::bytes).transpose()?.or(current);
            let sample = meter.insist(Measure {}).await?;
            reclaim.call(Rehearse { gauge: Gauge::of(&sample, budget), sample }).await
        }));
        Ok(())
    }
}

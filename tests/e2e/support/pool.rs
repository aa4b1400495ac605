//! The warm pool, as its messages show it.

use super::{Berth, Value, eventually_some, json, string};

impl Berth {
    #[track_caller]
    pub fn pool(&self) -> Value {
        self.send("/pool", "show", json!({}))
    }

    /// The id of a ready standby of the one repository in use.
    #[track_caller]
    pub fn await_repo_standby(&self, commit: &str) -> String {
        eventually_some(&format!("a standby is ready at {commit}"), || {
            let pool = self.pool();
            let mut standbys = pool["standbys"].as_array()?.iter();
            let ready =
                standbys.find(|standby| standby["repo"].is_string() && standby["stage"] == "ready")?;
            (pool["kinds"][1]["commit"] == commit).then(|| string(&ready["id"]))
        })
    }

    /// Waits until the pool has this many standbys, all ready, and gives their ids.
    #[track_caller]
    pub fn await_standbys(&self, count: usize) -> Vec<String> {
        self.await_standbys_other_than(count, &[])
    }

    #[track_caller]
    pub fn await_standbys_other_than(&self, count: usize, old: &[String]) -> Vec<String> {
        eventually_some(&format!("the pool has {count} standbys, and none of {old:?}"), || {
            // The pool may be restarting.
            let listed = self.cli(&["send", "--json", "/pool", "ls"]);
            let standbys: Vec<Value> = serde_json::from_str(&listed.stdout).ok()?;
            let ids: Vec<_> = standbys.iter().map(|standby| string(&standby["id"])).collect();
            let is_ready = standbys.iter().all(|standby| standby["stage"] == "ready");
            (is_ready && ids.len() == count && !ids.iter().any(|id| old.contains(id))).then_some(ids)
        })
    }
}

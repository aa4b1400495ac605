//! What `berth doctor` asks of Docker. It creates and pulls nothing.

use std::{path::PathBuf, sync::Arc, time::Duration};

use berth_actors::model::{Finding, Health, Result, User};
use bollard::models::SystemInfo;

use super::{
    client::{Client, call_within},
    host_agent::{self, Search},
    images::Images,
    stack::program::Compose,
};
use crate::layout::StateDir;

const INFO_WITHIN: Duration = Duration::from_secs(10);

pub struct Examiner(Arc<Client>);

impl Examiner {
    /// Gives the engine's findings, and an examiner if it answers.
    pub async fn connect() -> (Vec<Finding>, Option<Self>) {
        let client = Arc::new(Client::default());
        let examine = async {
            let engine = client.connect().await?;
            let info = call_within(INFO_WITHIN, "describe itself", client.api().await?.info()).await?;
            let found =
                Health::Ok.of("docker", format_args!("{}, API {}", engine.version, engine.api_version));
            Result::<_>::Ok([found].into_iter().chain(judge(&info)).collect())
        };
        match examine.await {
            Ok(findings) => (findings, Some(Self(client))),
            Err(error) => (vec![Health::Error.of("docker", error)], None),
        }
    }

    pub async fn has_image(&self, name: &str) -> Result<bool> {
        Ok(Images::new(self.0.clone()).find(name, User::UNPRIVILEGED).await?.is_some())
    }
}

pub async fn find_compose() -> Result<String> {
    Ok(format!("found as `{}`", Compose::find().await?.name()))
}

/// Where the `host` image would take an agent's program from.
pub fn find_program(state: &StateDir, program: &str) -> Option<PathBuf> {
    Search::of_daemon(host_agent::borrowed_roots(&state.borrowed())).find(program, None)
}

fn judge(info: &SystemInfo) -> Vec<Finding> {
    let live_restore = match info.live_restore_enabled {
        Some(true) => Ok("on, so turns outlive a restart of Docker"),
        _ => Err(
            "off, so restarting or upgrading Docker interrupts every turn; set \"live-restore\": true in \
                  /etc/docker/daemon.json, and run `sudo systemctl reload docker`",
        ),
    };
    let limits = [("memory", info.memory_limit), ("pids", info.pids_limit), ("cpu", info.cpu_cfs_quota)];
    let missing: Vec<_> =
        limits.iter().filter(|(_, works)| *works == Some(false)).map(|(name, _)| *name).collect();
    let version = info.cgroup_version.map(|version| version.to_string()).unwrap_or_default();
    let cgroups = match missing.join(", ") {
        none if none.is_empty() => Ok(format!("version {version}, with limits on memory, PIDs and CPU")),
        missing => Err(format!(
            "Docker lacks these controllers, so sessions are not held to their limits: {missing}; enable them on \
             the kernel's command line, as with cgroup_enable=memory, or delegate them to Docker's unit"
        )),
    };
    let mut findings = vec![
        Health::Warning.unless_ok("live-restore", live_restore),
        Health::Warning.unless_ok("cgroups", cgroups),
    ];
    let mut options = info.security_options.iter().flatten();
    if options.any(|option| option == "name=userns" || option == "name=rootless") {
        findings.push(Health::Warning.of(
            "docker",
            "it remaps users, so a session may not own its files; use an engine that runs as root, without userns-remap",
        ));
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_engine_is_faulted_only_for_what_it_lacks() {
        let warnings = |info: &SystemInfo| -> Vec<_> {
            judge(info).into_iter().filter(|finding| finding.status == Health::Warning).collect()
        };
        let mut info = SystemInfo { live_restore_enabled: Some(true), ..Default::default() };
        assert_eq!(warnings(&info), []);

        (info.live_restore_enabled, info.memory_limit) = (Some(false), Some(false));
        info.security_options = Some(vec!["name=rootless".into()]);
        let fixes = ["daemon.json", "limits: memory;", "userns-remap"];
        assert_eq!(warnings(&info).len(), fixes.len());
        for (finding, fix) in warnings(&info).iter().zip(fixes) {
            assert!(finding.message.contains(fix), "{finding:?}");
        }
    }
}

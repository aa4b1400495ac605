//! The operator's config and the facts about the host, as the actors see them.

use std::{collections::BTreeMap, net::SocketAddr, path::PathBuf, time::Duration};

use crate::{
    limits,
    model::{Code, Result, Usage, User},
    network::Network,
    protocol::{AgentLaunch, Driver, Permissions, TurnBounds},
    suggest::unknown,
};

pub const DEFAULT_PROFILE: &str = "default";
pub const HOST_IMAGE: &str = "host";
pub const SHELL_AGENT: &str = "shell";

#[derive(Debug, Clone, PartialEq)]
pub struct Settings {
    pub chaos: bool,
    pub default_memory: Option<u64>,
    pub max_memory: Option<u64>,
    /// For all containers together. Without one, the host's own usage counts.
    pub memory_budget: Option<u64>,
    pub idle_timeout: Option<Duration>,
    pub max_pinned: usize,
    pub max_running_turns: Option<usize>,
    pub min_free_disk: Option<u64>,
    pub api: ApiSettings,
    pub gateway: GatewaySettings,
    pub previews: PreviewSettings,
    /// Always has [`DEFAULT_PROFILE`].
    pub profiles: BTreeMap<String, Profile>,
    /// Always has [`SHELL_AGENT`].
    pub agents: BTreeMap<String, Agent>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Profile {
    pub image: String,
    pub network: Network,
    /// Standbys for empty sessions, and for each repository that was used lately.
    pub warm: Option<usize>,
    pub memory: Option<u64>,
    /// Host paths that appear, read-only, at the same place in the container.
    pub mounts: Vec<PathBuf>,
    pub env: BTreeMap<String, String>,
    /// Variables for the agent that are kept secret. It is read for each turn.
    pub env_file: Option<PathBuf>,
    /// A host directory that appears, read-only, at `/credentials`.
    pub credentials: Option<PathBuf>,
    /// Whether a Compose file may build images, which happens outside the network policy.
    pub compose_build: bool,
    /// Shell commands, for a workspace whose `berth.toml` has none.
    pub install: Vec<String>,
    pub install_timeout: Duration,
    /// Whether to push after each turn.
    pub push: bool,
    /// A shell command, run on the host.
    pub after_push: Option<String>,
    /// A shell command, run on the host.
    pub after_turn: Option<String>,
    /// Added to the command of the agent with each name.
    pub agent_args: BTreeMap<String, Vec<String>>,
    pub permissions: Permissions,
    pub git_name: Option<String>,
    pub git_email: Option<String>,
    pub turn_timeout: Option<Duration>,
    /// For each session, in US dollars.
    pub max_cost: Option<f64>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Agent {
    pub driver: Driver,
    pub command: Vec<String>,
    /// The variables that may hold its key. No other agent gets them.
    pub secrets: Vec<String>,
}

/// Each one's name is also its program's. With its driver, and the variables that may hold its key.
const BUILT_IN_AGENTS: &[(&str, Driver, &[&str])] = &[
    ("claude", Driver::Claude, &["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"]),
    ("codex", Driver::Codex, &["CODEX_API_KEY", "OPENAI_API_KEY"]),
];

impl Agent {
    pub fn built_in() -> BTreeMap<String, Self> {
        let shell = Self { driver: Driver::Shell, command: Vec::new(), secrets: Vec::new() };
        let programs = BUILT_IN_AGENTS.iter().map(|&(name, driver, secrets)| {
            let secrets = secrets.iter().map(ToString::to_string).collect();
            (name.into(), Self { driver, command: vec![name.into()], secrets })
        });
        programs.chain([(SHELL_AGENT.into(), shell)]).collect()
    }
}

/// What is unset here comes from the daemon's environment and the host's resolv.conf.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct GatewaySettings {
    pub proxy: Option<String>,
    pub no_proxy: Option<Vec<String>>,
    pub dns: Vec<SocketAddr>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct PreviewSettings {
    pub address: std::net::IpAddr,
    /// Without one, the installation takes a free port and keeps to it.
    pub port: Option<u16>,
    /// What browsers ask for, with a `*` where a preview's label goes.
    pub url: Option<String>,
}

impl Default for PreviewSettings {
    fn default() -> Self {
        Self { address: std::net::Ipv4Addr::LOCALHOST.into(), port: None, url: None }
    }
}

impl PreviewSettings {
    pub fn url_of(&self, label: &str, listener_port: u16) -> String {
        match &self.url {
            Some(url) => url.replace('*', label) + "/",
            None => format!("http://{label}.localhost:{listener_port}/"),
        }
    }
}

/// Read only when the daemon starts.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ApiSettings {
    pub listen: Option<SocketAddr>,
    pub token_file: Option<PathBuf>,
}

/// What can't change while the daemon runs.
#[derive(Debug, Clone)]
pub struct Host {
    /// The lesser of RAM and the daemon's own cgroup limit.
    pub memory: u64,
    pub daemon_user: User,
    /// The directory that holds every managed lease.
    pub lease_base: PathBuf,
    /// Names the binary that new containers get as their worker.
    pub build: String,
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            image: HOST_IMAGE.into(),
            network: Network::default(),
            warm: None,
            memory: None,
            mounts: Vec::new(),
            env: BTreeMap::new(),
            env_file: None,
            credentials: None,
            compose_build: false,
            install: Vec::new(),
            install_timeout: Duration::from_secs(30 * 60),
            push: false,
            after_push: None,
            after_turn: None,
            agent_args: BTreeMap::new(),
            permissions: Permissions::Allow,
            git_name: None,
            git_email: None,
            turn_timeout: None,
            max_cost: None,
        }
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            chaos: false,
            default_memory: None,
            max_memory: None,
            memory_budget: None,
            idle_timeout: None,
            max_pinned: limits::PINNED_SESSIONS,
            max_running_turns: None,
            min_free_disk: None,
            api: ApiSettings::default(),
            gateway: GatewaySettings::default(),
            previews: PreviewSettings::default(),
            profiles: [(DEFAULT_PROFILE.into(), Profile::default())].into(),
            agents: Agent::built_in(),
        }
    }
}

impl Profile {
    /// As the variables that git reads.
    pub fn git_identity(&self) -> BTreeMap<String, String> {
        let mut variables = BTreeMap::new();
        for (part, value) in [("NAME", &self.git_name), ("EMAIL", &self.git_email)] {
            for (role, value) in
                ["AUTHOR", "COMMITTER"].into_iter().filter_map(|role| Some((role, value.clone()?)))
            {
                variables.insert(format!("GIT_{role}_{part}"), value);
            }
        }
        variables
    }

    /// For the next turn of a session that has used this much. Fails if there may be none.
    pub fn bounds(&self, used: Usage) -> Result<TurnBounds> {
        let spent = used.cost.unwrap_or(0.0);
        match self.max_cost {
            Some(most) if spent >= most => Err(Code::LimitExceeded.error(format_args!(
                "the session has cost ${spent:.2} and its profile's max_cost is ${most:.2}; raise that, or open a new session"
            ))),
            most => Ok(TurnBounds { timeout: self.turn_timeout, cost: most.map(|most| most - spent) }),
        }
    }
}

impl Settings {
    pub fn profile(&self, name: &str) -> Result<&Profile> {
        self.profiles.get(name).ok_or_else(|| unknown("profile", name, self.profiles.keys()))
    }

    pub fn agent(&self, name: &str) -> Result<&Agent> {
        self.agents.get(name).ok_or_else(|| unknown("agent", name, self.agents.keys()))
    }

    /// What a session may come to run: its agent's program, or every agent's if it has none yet.
    pub fn programs(&self, agent: Option<&str>) -> Vec<String> {
        let agents = self.agents.iter().filter(|(name, _)| agent.is_none_or(|agent| agent == *name));
        agents.filter_map(|(_, agent)| agent.command.first().cloned()).collect()
    }

    pub fn launch(&self, agent: &str, profile: &str) -> Result<AgentLaunch> {
        let Agent { driver, mut command, .. } = self.agent(agent)?.clone();
        let profile = self.profile(profile)?;
        command.extend(profile.agent_args.get(agent).into_iter().flatten().cloned());
        // A resident process is told its budget when it starts, so a new one must replace the process.
        let budget = profile.max_cost.map(|dollars| ("BERTH_MAX_COST".into(), dollars.to_string()));
        let env = profile.git_identity().into_iter().chain(budget).chain(profile.env.clone()).collect();
        Ok(AgentLaunch { driver, command, env, permissions: profile.permissions })
    }

    /// The maximum bounds only what Berth picks: a profile's own figure is used as given.
    pub fn memory_for(&self, profile: &Profile, host: &Host) -> u64 {
        profile.memory.unwrap_or_else(|| {
            let picked = self.default_memory.unwrap_or_else(|| limits::container_memory(host.memory));
            picked.min(self.max_memory.unwrap_or(u64::MAX))
        })
    }
}

impl Host {
    pub fn managed_user(&self) -> User {
        self.daemon_user.unprivileged()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limits::MIB;

    #[test]
    fn the_maximum_bounds_the_default_but_not_a_profile() {
        let host =
            Host { memory: 16384 * MIB, daemon_user: User::ROOT, lease_base: "/b".into(), build: "b".into() };
        let memory = |default: Option<u64>, max: Option<u64>, own: Option<u64>| {
            Settings { default_memory: default, max_memory: max, ..Settings::default() }
                .memory_for(&Profile { memory: own, ..Profile::default() }, &host)
        };
        assert_eq!(memory(None, None, None), 7168 * MIB);
        assert_eq!(memory(None, Some(100), None), 100);
        assert_eq!(memory(Some(50), Some(100), None), 50);
        assert_eq!(memory(Some(500), Some(100), None), 100);
        assert_eq!(memory(Some(50), Some(100), Some(900)), 900);
    }
}

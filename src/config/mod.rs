//! The operator's `config.toml`, and how much memory the host has.
//!
//! A new key is one `table.get` line here, and an entry in `config/config.toml`.

pub(crate) mod dotenv;
mod host_memory;
mod network;
mod pool;
mod previews;
mod reader;
mod repo;
mod secrets;
#[cfg(test)]
mod tests;
mod values;

use std::{fmt::Display, fs, io, path::Path};

use berth_actors::{
    model::{Code, Result},
    protocol::{Driver, Permissions},
    settings::{Agent, Profile, SHELL_AGENT, Settings},
};
pub use host_memory::host_memory;
pub use pool::default_warm;
use reader::{Parsed, Problem, Value};
pub use repo::{FILE as REPO_CONFIG, read_repo_config};
pub use secrets::HostSecrets;

const DRIVERS: &[(&str, Driver)] = &[
    ("acp", Driver::Acp),
    ("claude", Driver::Claude),
    ("codex", Driver::Codex),
    ("stream-json", Driver::StreamJson),
];
const PERMISSIONS: [(&str, Permissions); 2] = [("allow", Permissions::Allow), ("ask", Permissions::Ask)];

/// An absent file gives the defaults.
pub fn load(path: &Path) -> Result<Settings> {
    let file = path.to_string_lossy();
    let file = file.escape_debug();
    let bytes = match fs::read(path) {
        Ok(bytes) => bytes,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Settings::default()),
        Err(error) => {
            return Err(Code::InvalidConfig
                .error(format_args!("can't read {file}: {error}; make it a readable file, or remove it")));
        }
    };
    parse(file, &bytes, settings)
}

fn parse<T>(file: impl Display, bytes: &[u8], read: impl FnOnce(&Value) -> Parsed<T>) -> Result<T> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    let text = text.replace("\r\n", "\n");
    let parsed = if malformed {
        let offset = text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0);
        Err(Problem { offset, message: "this is not UTF-8; save the file as UTF-8".into() })
    } else {
        reader::document(&text, read)
    };
    parsed.map_err(|Problem { offset, message }| {
        let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        Code::InvalidConfig.error(format_args!("{file}:{line}: {message}"))
    })
}

fn settings(value: &Value) -> Parsed<Settings> {
    value.table(|table| {
        let mut settings = Settings {
            api: table.get("api", network::api)?.unwrap_or_default(),
            chaos: table.get("chaos", Value::boolean)?.unwrap_or_default(),
            default_memory: table.get("default_memory", values::memory)?,
            gateway: table.get("gateway", network::gateway)?.unwrap_or_default(),
            previews: table.get("previews", previews::previews)?.unwrap_or_default(),
            max_memory: table.get("max_memory", values::memory)?,
            memory_budget: table.get("memory_budget", values::memory)?,
            idle_timeout: table.get("idle_timeout", values::duration)?,
            max_pinned: table.get("max_pinned", values::count)?.unwrap_or(Settings::default().max_pinned),
            max_running_turns: table.get("max_running_turns", values::at_least_one)?,
            min_free_disk: table.get("min_free_disk", values::size)?,
            ..Settings::default()
        };
        let profiles = table.get("profiles", |all| all.map(values::name, profile))?;
        settings.profiles.extend(profiles.unwrap_or_default());
        let agents = table.get("agents", |all| all.map(agent_name, agent))?;
        settings.agents.extend(agents.unwrap_or_default());
        Ok(settings)
    })
}

fn profile(value: &Value) -> Parsed<Profile> {
    value.table(|table| {
        Ok(Profile {
            image: table.get("image", values::image)?.unwrap_or(Profile::default().image),
            network: table.get("network", network::network)?.unwrap_or_default(),
            warm: table.get("warm", pool::size)?,
            memory: table.get("memory", values::memory)?,
            mounts: table.get("mounts", |all| all.list(values::host_path))?.unwrap_or_default(),
            env: table.get("env", |all| all.map(values::variable_name, Value::text))?.unwrap_or_default(),
            env_file: table.get("env_file", values::host_path)?,
            credentials: table.get("credentials", values::host_path)?,
            compose_build: table.get("compose_build", Value::boolean)?.unwrap_or_default(),
            install: table.get("install", values::shell_commands)?.unwrap_or_default(),
            install_timeout: table
                .get("install_timeout", values::duration)?
                .unwrap_or(Profile::default().install_timeout),
            push: table.get("push", Value::boolean)?.unwrap_or_default(),
            after_push: table.get("after_push", Value::text)?,
            after_turn: table.get("after_turn", Value::text)?,
            agent_args: table
                .get("agent_args", |all| all.map(values::name, |args| args.list(Value::text)))?
                .unwrap_or_default(),
            permissions: table
                .get("permissions", |value| values::one_of(value, "mode", &PERMISSIONS))?
                .unwrap_or_default(),
            git_name: table.get("git_name", Value::text)?,
            git_email: table.get("git_email", Value::text)?,
            turn_timeout: table.get("turn_timeout", values::duration)?,
            max_cost: table.get("max_cost", values::dollars)?,
        })
    })
}

fn agent_name(name: &str) -> Result<(), String> {
    if name == SHELL_AGENT {
        return Err("this agent is built in and can't be redefined; choose another name".into());
    }
    values::name(name)
}

/// An entry with the name of a built-in agent changes only the keys that it has.
fn agent(value: &Value) -> Parsed<Agent> {
    let (driver, command, secrets) = value.table(|table| {
        Ok((
            table.get("driver", driver)?,
            table.get("command", values::command)?,
            table.get("secrets", |all| all.list(values::secret_name))?,
        ))
    })?;
    let mut built_in = Agent::built_in();
    let named = value.key().strip_prefix("agents.").and_then(|name| built_in.remove(name));
    let driver = (driver.or(named.as_ref().map(|agent| agent.driver)))
        .ok_or_else(|| value.problem("it has no driver; add driver = \"stream-json\""))?;
    let base = named.or_else(|| built_in.into_values().find(|agent| agent.driver == driver));
    let (base_command, base_secrets) = base.map(|agent| (agent.command, agent.secrets)).unzip();
    Ok(Agent {
        driver,
        command: (command.or(base_command))
            .ok_or_else(|| value.problem("it has no command; add command = [\"program\"]"))?,
        secrets: secrets.or(base_secrets).unwrap_or_default(),
    })
}

fn driver(value: &Value) -> Parsed<Driver> {
    values::one_of(value, "driver", DRIVERS)
}

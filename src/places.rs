//! Where an installation keeps its state, its control socket and its config.

use std::{env, path::PathBuf};

use berth_actors::model::{Code, Result};

const SOCKET: &str = "berth.sock";
const CONFIG: &str = "config.toml";

#[derive(Debug, Clone, PartialEq)]
pub struct Places {
    pub state: PathBuf,
    pub socket: PathBuf,
    pub config: PathBuf,
}

impl Places {
    /// Those of the daemon that this user would start.
    pub fn own() -> Result<Self> {
        if let Some(home) = variable("BERTH_HOME") {
            let home = std::path::absolute(home).map_err(|error| {
                Code::InvalidConfig.error(format_args!("BERTH_HOME is not a usable path: {error}"))
            })?;
            return Ok(Self { socket: home.join(SOCKET), config: home.join(CONFIG), state: home });
        }
        let state = xdg("XDG_STATE_HOME", ".local/state")?;
        // Not in XDG_RUNTIME_DIR, which cron lacks and a logout deletes under a running daemon.
        Ok(Self {
            socket: state.join(SOCKET),
            config: xdg("XDG_CONFIG_HOME", ".config")?.join(CONFIG),
            state,
        })
    }

    pub fn system() -> Self {
        Self {
            state: "/var/lib/berth".into(),
            socket: PathBuf::from("/run").join(SOCKET),
            config: PathBuf::from("/etc/berth").join(CONFIG),
        }
    }

    /// The sockets that a client tries, in order.
    pub fn sockets() -> Result<Vec<PathBuf>> {
        if variable("BERTH_HOME").is_some() {
            return Ok(vec![Self::own()?.socket]);
        }
        Ok(Self::own().into_iter().chain([Self::system()]).map(|places| places.socket).collect())
    }

    /// Where a daemon that the CLI started writes its log.
    pub fn log(&self) -> PathBuf {
        self.state.join("daemon.log")
    }
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn xdg(name: &str, below_home: &str) -> Result<PathBuf> {
    let base =
        variable(name).filter(|path| path.is_absolute()).or_else(|| Some(variable("HOME")?.join(below_home)));
    base.map(|base| base.join("berth")).ok_or_else(|| {
        Code::InvalidConfig.error("HOME is not set; set it, or set BERTH_HOME to a directory for Berth")
    })
}

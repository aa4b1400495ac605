//! `berth doctor`.

use berth_actors::{
    model::{Code, Finding, Health, Result},
    root,
};
use clap::Args;
use serde_json::json;

use crate::{
    cli::{
        client::{Client, Retry},
        console::Console,
        exit,
        route::ActorPath,
        table, text,
    },
    doctor,
    places::Places,
};

/// Check the host and the config, and say how to fix each finding
///
/// A running daemon does the checks, since its user, PATH and keys are the ones that count. Without one this process does, and starts none. Exits with 1 only if the config is bad or no session could start.
#[derive(Args)]
#[command(after_help = "Examples:
  berth doctor
  berth doctor --json | jq '.[] | select(.status != \"ok\")'")]
pub struct Doctor {}

impl Doctor {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let findings = findings(client).await?;
        if console.json {
            console.print(text::json_line(&json!(findings).to_string()))?;
        } else {
            let row =
                |found: &Finding| [text::word(found.status), found.check.clone(), found.message.clone()];
            console.print(table::render(findings.iter().map(row)))?;
        }
        let is_broken = findings.iter().any(|finding| finding.status == Health::Error);
        Ok(if is_broken { exit::FAILURE } else { exit::SUCCESS })
    }
}

async fn findings(client: &Client) -> Result<Vec<Finding>> {
    let ask = async {
        if !client.has_daemon()? {
            return Ok(None);
        }
        client.ask(&ActorPath::ROOT, &root::Doctor {}, Retry::Never).await?.parse().map(Some)
    };
    let (daemon, findings) = match ask.await {
        Ok(Some(findings)) => (Health::Ok.of("daemon", "running, and it made these checks"), findings),
        Ok(None) => {
            let daemon = Health::Ok.of("daemon", "not running; `berth run` and `berth new` start one");
            (daemon, doctor::examine(&Places::own()?).await)
        }
        Err(error) if error.code == Code::UnknownMessage => {
            let fix = "it is of an older build, so these checks are not its own; restart it, which harms no session";
            (Health::Warning.of("daemon", fix), doctor::examine(&Places::own()?).await)
        }
        // This process's own config and state may have nothing to do with that daemon's.
        Err(error) => (Health::Error.of("daemon", error), Vec::new()),
    };
    Ok([daemon].into_iter().chain(findings).collect())
}

//! `berth preview`.

use berth_actors::{
    model::{Endpoint, Result},
    previews::{self, ListPreviews, OpenPreview, PreviewView, RevokePreviews},
    stack::ListServices,
    suggest,
};
use clap::Args;

use crate::cli::{
    client::{Client, Retry},
    console::Console,
    exit,
    route::ActorPath,
    table,
};

/// Print a URL for a port of a session or of one of its services
///
/// Whoever holds the URL can reach that port, and no other. It stays the same until it is revoked. With no port,
/// this lists the URLs that exist.
#[derive(Args)]
#[command(after_help = "Examples:
  berth preview scratch 3000
  berth preview scratch web:5173
  berth preview scratch
  berth preview scratch 3000 --revoke")]
pub struct Preview {
    /// An id, a unique prefix of one, or a name
    session: Option<String>,
    /// The server may listen on any address in its container, localhost included
    #[arg(value_name = "[SERVICE:]PORT")]
    endpoint: Option<Endpoint>,
    /// Show the server the URL's own host name, in place of localhost, for an app that writes it into pages
    #[arg(long, requires = "endpoint", conflicts_with = "revoke")]
    keep_host: bool,
    /// End this port's URL, or with no port all of the session's, and cut the open connections
    #[arg(long, requires = "session")]
    revoke: bool,
}

impl Preview {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let actor = &ActorPath::parse(previews::PATH)?;
        match (self.session, self.endpoint) {
            (Some(session), endpoint) if self.revoke => {
                let answer =
                    client.ask(actor, &RevokePreviews { session, endpoint }, Retry::IfUnseen).await?;
                console.answer(&answer, |ended| ended.iter().map(|one| format!("revoked {one}\n")).collect())
            }
            (Some(session), Some(endpoint)) => {
                let open = OpenPreview { session, endpoint, keep_host: self.keep_host };
                let answer = client.ask(actor, &open, Retry::ForAMinute).await?;
                if let Some(doubt) = doubt(client, answer.parse()?).await {
                    console.note(doubt);
                }
                console.answer(&answer, |view| view.url + "\n")
            }
            (session, _) => {
                let answer = client.ask(actor, &ListPreviews { session }, Retry::ForAMinute).await?;
                console.answer(&answer, |views| {
                    let rows =
                        views.into_iter().map(|it| [it.session.to_string(), it.endpoint.into(), it.url]);
                    table::with_heading(["SESSION", "PORT", "URL"], rows)
                })
            }
        }?;
        Ok(exit::SUCCESS)
    }
}

/// A URL may come before its service, as it may before its server. A typo is likelier, so this points it out.
async fn doubt(client: &Client, PreviewView { session, endpoint, .. }: PreviewView) -> Option<String> {
    let (wanted, actor) = (endpoint.service?, ActorPath::parse(&format!("/sessions/{session}/stack")).ok()?);
    let stack = client.send(&actor, &ListServices {}).await.ok().filter(|stack| !stack.changing)?;
    let names: Vec<_> = stack.services.into_iter().map(|service| service.name).collect();
    let hint = match &names[..] {
        [] => format!("see `berth services {session}`"),
        names => suggest::hint(&wanted, names),
    };
    (!names.contains(&wanted)).then(|| format!("the session has no service {wanted:?} yet; {hint}"))
}

//! `berth services`.

use std::collections::HashMap;

use berth_actors::{
    model::Result,
    ports::{LogLine, LogRequest, ServiceView},
    stack::{ListServices, StackView, StartServices},
};
use clap::Args;
use jiff::Timestamp;

use crate::cli::{
    client::{Attempts, Client, Retry, decode},
    console::Console,
    exit,
    lines::Splitter,
    reach::Setback,
    route::Session,
    table, text,
};

/// Show a session's services, or their logs
///
/// The services are those of the Compose file that the workspace's berth.toml names. This wakes nothing.
#[derive(Args)]
#[command(after_help = "Examples:
  berth services scratch
  berth services scratch db --follow --tail 20")]
pub struct Services {
    /// An id, a unique prefix of one, or a name
    session: String,
    /// Print the log of this service
    service: Option<String>,
    /// Print the log of every service
    #[arg(long)]
    logs: bool,
    /// Keep printing new lines, through restarts of the services and of the daemon
    #[arg(short, long)]
    follow: bool,
    /// Begin with only this many lines of each log
    #[arg(short = 'n', long, value_name = "LINES")]
    tail: Option<u32>,
    /// First start whatever failed or is stopped, and wait for it
    #[arg(long, conflicts_with_all = ["service", "logs", "follow", "tail"])]
    up: bool,
}

impl Services {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let session = Session::from(&client.look_up(&self.session).await?.id);
        if self.logs || self.follow || self.service.is_some() || self.tail.is_some() {
            let request =
                LogRequest { service: self.service, tail: self.tail, after: None, follow: self.follow };
            return print_logs(client, console, &session, request).await.map(|()| exit::SUCCESS);
        }
        let answer = match self.up {
            true => client.ask(&session.stack(), &StartServices {}, Retry::ForAMinute).await?,
            false => client.ask(&session.stack(), &ListServices {}, Retry::ForAMinute).await?,
        };
        console.answer(&answer, |view| rows(view.services))?;
        let StackView { changing, problem, services, .. } = answer.parse()?;
        let remark = match &problem {
            Some(problem) => Some(problem.as_str()),
            None if changing => Some("the services are being changed"),
            None => {
                services.is_empty().then_some("there are no services; berth.toml can name a Compose file")
            }
        };
        remark.into_iter().filter(|_| !console.json).for_each(|remark| console.note(remark));
        Ok(if self.up && problem.is_some() { exit::FAILURE } else { exit::SUCCESS })
    }
}

fn rows(services: Vec<ServiceView>) -> String {
    if services.is_empty() {
        return String::new();
    }
    let row = |ServiceView { name, state, exit_code, image, container }| {
        [name, text::word(state), table::or_dash(exit_code), image, format!("{container:.12}")]
    };
    table::with_heading(["SERVICE", "STATE", "EXIT", "IMAGE", "CONTAINER"], services.into_iter().map(row))
}

async fn print_logs(
    client: &Client,
    console: Console,
    session: &Session,
    mut request: LogRequest,
) -> Result<()> {
    let mut attempts = Attempts::new(if request.follow { Retry::ForEver } else { Retry::IfUnseen });
    // Where each service's log had got to when the last connection was lost.
    let mut printed: HashMap<String, Timestamp> = HashMap::new();
    let began = Timestamp::now();
    loop {
        let (mut splitter, earlier) = (Splitter::default(), printed.clone());
        let mut has_connected = false;
        let read = async {
            let mut response = client.stream(&session.logs_url(&request)).await?;
            has_connected = true;
            attempts.made_progress();
            while let Some(chunk) = response.chunk().await? {
                for json in splitter.push(&chunk).iter() {
                    let LogLine { time, service, text, .. } = decode(json)?;
                    if earlier.get(&service).is_some_and(|last| time <= *last) {
                        continue;
                    }
                    let plain = text::one_line(&text::Stripper::default().strip(&text).replace('\t', "    "));
                    match (console.json, &request.service) {
                        (true, _) => console.print(text::json_line(&String::from_utf8_lossy(json)))?,
                        (false, Some(_)) => console.print(format!("{plain}\n"))?,
                        (false, None) => {
                            console.print(format!("{} | {plain}\n", text::one_line(&service)))?
                        }
                    }
                    printed.insert(service, time);
                }
            }
            Ok::<_, Setback>(())
        };
        let Err(setback) = read.await else { return Ok(()) };
        if has_connected && request.tail.take().is_some() {
            request.after = Some(began);
        }
        attempts.pause(setback, client).await?;
    }
}

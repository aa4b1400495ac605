//! `berth trace`.

use berth_actors::{
    model::Result,
    runtime::{TraceEntry, TraceKind},
};
use clap::Args;
use serde_json::Value;

use crate::cli::{
    client::{Attempts, Client, Retry, decode},
    console::Console,
    lines::Splitter,
    reach::Setback,
    route::{self, ActorPath},
    text,
};

/// Print an actor's messages as they pass
///
/// A message is marked > and its reply <, with the time between them. Text is shown only by its length, so no
/// prompt, command or key appears. It runs until Ctrl-C, through any restart of the actor or the daemon.
#[derive(Args)]
#[command(after_help = "Examples:
  berth trace /store
  berth trace /sessions/scratch --recursive
  berth trace / -r --json | jq 'select(.micros > 100000)'")]
pub struct Trace {
    /// As `berth tree` shows it; a session may go by its name or a prefix of its id
    path: String,
    /// Trace every actor below it too
    #[arg(short, long)]
    recursive: bool,
}

impl Trace {
    pub async fn run(mut self, client: &Client, console: Console) -> Result<u8> {
        ActorPath::parse(&self.path)?;
        let mut attempts = Attempts::new(Retry::ForEver);
        loop {
            let setback = self.follow(client, console, &mut attempts).await.err().unwrap_or(Setback::Lost);
            attempts.pause(setback, client).await?;
        }
    }

    async fn follow(
        &mut self,
        client: &Client,
        console: Console,
        attempts: &mut Attempts,
    ) -> Result<(), Setback> {
        let url = route::trace_url(&self.path, self.recursive);
        let (mut response, mut splitter) = (client.stream(&url).await?, Splitter::default());
        while let Some(chunk) = response.chunk().await? {
            attempts.made_progress();
            let mut out = Vec::new();
            for line in splitter.push(&chunk).iter() {
                let entry: TraceEntry = decode(line)?;
                // A name can pass to another session, so a later attempt goes by the id.
                if entry.kind == TraceKind::Tracing {
                    self.path.clone_from(&entry.path);
                }
                if console.json {
                    text::push_json_line(&mut out, line);
                } else {
                    out.extend(describe(entry).bytes().chain([b'\n']));
                }
            }
            console.print(out)?;
        }
        Ok(())
    }
}

fn describe(TraceEntry { time, path, kind }: TraceEntry) -> String {
    let ended = |id, name, outcome: &str, micros: u64| {
        format!("< #{id} {name} {outcome} after {:.1} ms", micros as f64 / 1000.0)
    };
    let what = match kind {
        TraceKind::Message { id, name, fields } => {
            let fields = fields.into_iter().filter_map(|(field, value)| match value {
                Value::Null => None,
                Value::String(text) => Some(format!(" {field}={text}")),
                other => Some(format!(" {field}={other}")),
            });
            format!("> #{id} {name}{}", fields.collect::<String>())
        }
        TraceKind::Reply { id, name, micros, error } => {
            ended(id, name, &error.map_or("ok".into(), text::word), micros)
        }
        TraceKind::Unanswered { id, name, micros } => ended(id, name, "unanswered", micros),
        TraceKind::Tracing => "- tracing".into(),
        TraceKind::Started => "- started".into(),
        TraceKind::Failed { cause } => format!("- failed: {cause}"),
        TraceKind::Stopped => "- stopped".into(),
        TraceKind::Gap { dropped } => {
            format!("- {dropped} entries were dropped, because the reader fell behind")
        }
    };
    text::one_line(&format!("{} {path} {what}", time.strftime("%T%.3fZ")))
}

//! `berth events`.

use berth_actors::model::Result;
use clap::Args;

use crate::cli::{
    client::{Client, decode},
    console::Console,
    exit,
    feed::Feed,
    route::Session,
    text,
    transcript::Transcript,
};

/// Print a session's transcript
///
/// In the margin, > marks a prompt, | the agent's stdout and ! its stderr. With --json, each line is one event.
#[derive(Args)]
#[command(after_help = "Examples:
  berth events scratch --follow
  berth events scratch --since 120 --json")]
pub struct Events {
    /// An id, a unique prefix of one, or a name
    session: String,
    /// Print only the events after this one
    #[arg(long, value_name = "SEQ", default_value_t = 0)]
    since: u64,
    /// Keep printing new events, through any restart of the daemon
    #[arg(short, long)]
    follow: bool,
}

impl Events {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let session = Session::from(&client.look_up(&self.session).await?.id);
        let mut feed = Feed::new(client, session, self.since, self.follow);
        let (mut transcript, mut json) = (Transcript::default(), Vec::new());
        while let Some(lines) = feed.next().await? {
            if console.json {
                json.clear();
                lines.iter().for_each(|line| text::push_json_line(&mut json, line));
                console.print(&json)?;
            } else {
                for line in lines.iter() {
                    transcript.push(&decode(line)?);
                }
                console.print(transcript.take())?;
            }
        }
        transcript.end_line();
        console.print(transcript.take())?;
        Ok(exit::SUCCESS)
    }
}

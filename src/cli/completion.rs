//! Completes a command line for a shell, asking the daemon for sessions, actors and messages.

use std::{env, ffi::OsString, time::Duration};

use berth_actors::{catalog, model::Result, root::ListTree, sessions::List};
use clap::{Arg, CommandFactory};
use clap_complete::{ArgValueCandidates, CompleteEnv, CompletionCandidate};

use super::{
    Cli,
    client::{Client, Retry},
    console::Console,
    route::ActorPath,
    text,
};

/// The shell's script calls back with this set.
pub const VARIABLE: &str = "BERTH_COMPLETE";
/// Somebody is waiting at a prompt.
const PATIENCE: Duration = Duration::from_secs(1);

/// Exits if this process was started to complete a line.
pub fn serve_if_asked() {
    CompleteEnv::with_factory(|| with_candidates(shown())).var(VARIABLE).complete();
}

/// A hidden command would be offered when nothing else matches.
fn shown() -> clap::Command {
    let all = Cli::command();
    let commands = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    clap::Command::new("berth")
        .version(env!("CARGO_PKG_VERSION"))
        .args(all.get_arguments().cloned())
        .subcommands(commands)
}

fn with_candidates(command: clap::Command) -> clap::Command {
    let takes_actor =
        ["send", "messages", "trace", "chaos", "kill", "panic", "hang"].contains(&command.get_name());
    let complete = |arg: Arg| match arg.get_id().as_str() {
        "session" | "sessions" => arg.add(ArgValueCandidates::new(|| ask(sessions))),
        "path" if takes_actor => arg.add(ArgValueCandidates::new(|| ask(actors))),
        "message" if takes_actor => arg.add(ArgValueCandidates::new(|| ask(messages))),
        _ => arg,
    };
    command.mut_args(complete).mut_subcommands(with_candidates)
}

/// Each candidate has a hint. With no daemon there are none, and no complaint.
fn ask(question: impl AsyncFnOnce(&Client) -> Result<Vec<(String, String)>>) -> Vec<CompletionCandidate> {
    let answer = || {
        let client = Client::new(Console { json: false }).ok()?;
        super::runtime()
            .ok()?
            .block_on(async { tokio::time::timeout(PATIENCE, question(&client)).await.ok()?.ok() })
    };
    let candidates = answer().unwrap_or_default().into_iter();
    candidates
        .map(|(value, hint)| CompletionCandidate::new(value).help(Some(text::one_line(&hint).into())))
        .collect()
}

async fn sessions(client: &Client) -> Result<Vec<(String, String)>> {
    let sessions =
        client.ask(&ActorPath::sessions(), &List { states: Vec::new() }, Retry::Never).await?.parse()?;
    let selectors = sessions.into_iter().flat_map(|session| {
        let names = session.name.map(|name| name.to_string()).into_iter().chain([session.id.to_string()]);
        names.map(move |selector| (selector, text::word(session.state)))
    });
    Ok(selectors.collect())
}

async fn actors(client: &Client) -> Result<Vec<(String, String)>> {
    let running = client.ask(&ActorPath::ROOT, &ListTree {}, Retry::Never).await?.parse()?;
    let mut paths: Vec<_> = running.into_iter().map(|actor| (actor.path, actor.kind)).collect();
    // A sleeping session has no actors until it is asked, and the tree has no names.
    let catalog = catalog::all();
    for (selector, _) in sessions(client).await? {
        let own =
            catalog.iter().map(|entry| (entry.path.replace("{session}", &selector), entry.kind.to_owned()));
        paths.extend(own.filter(|(path, _)| !path.contains('{')));
    }
    paths.sort();
    paths.dedup();
    Ok(paths)
}

async fn messages(client: &Client) -> Result<Vec<(String, String)>> {
    let words = env::args_os().map(OsString::into_string).filter_map(Result::ok);
    let path = words.skip_while(|word| word != "send").skip(1).find(|word| !word.starts_with('-'));
    if !client.has_daemon()? {
        return Ok(Vec::new());
    }
    let messages = client.messages(&ActorPath::parse(&path.unwrap_or_default())?).await?.parse()?;
    Ok(messages.into_iter().map(|message| (message.name, message.description)).collect())
}

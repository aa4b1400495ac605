//! Commands that open a session.

use std::path::{self, PathBuf};

use berth_actors::{
    limits,
    model::{Code, GitRef, Name, Ownership, Result},
    session::{Accepted, Archive, Remove, SessionView, Show},
    sessions::Open,
};
use clap::Args;

use crate::{
    cli::{
        client::{Answer, Client, Retry},
        console::Console,
        ctrl_c::CtrlC,
        exit, follow, input, launch, repo,
        route::{ActorPath, Session},
        text,
    },
    workspace,
};

#[derive(Args)]
struct Options {
    /// `shell`, which runs a prompt as a script, or an agent from the config
    #[arg(long)]
    agent: Option<String>,
    /// Work in a clone of this git repository, given by its URL or its path
    #[arg(long, value_name = "URL", conflicts_with = "dir", value_hint = clap::ValueHint::DirPath)]
    repo: Option<String>,
    /// The branch, tag or commit to start from [default: the repository's HEAD]
    #[arg(long, requires = "repo")]
    r#ref: Option<String>,
    /// Start from Berth's cache of the repository, without asking the remote what is new
    #[arg(long, requires = "repo")]
    cached: bool,
    /// Leave the repository's submodules empty
    #[arg(long, requires = "repo")]
    no_submodules: bool,
    /// Work in this directory, where Berth never deletes anything [default: a new, empty repository]
    #[arg(long, value_name = "PATH", value_hint = clap::ValueHint::DirPath)]
    dir: Option<PathBuf>,
    /// Let the session write to the directory's .git, whose hooks and config git runs on the host
    #[arg(long, requires = "dir")]
    writable_git: bool,
    /// The container's image, pulled if absent [default: the profile's]
    #[arg(long)]
    image: Option<String>,
    /// A profile from the config [default: default]
    #[arg(long)]
    profile: Option<String>,
    /// A name to use in place of the session's id
    #[arg(long)]
    name: Option<String>,
}

impl Options {
    async fn open(self, client: &Client, console: Console) -> Result<Answer<SessionView>> {
        let Self { agent, repo, r#ref, cached, no_submodules, dir, writable_git, image, profile, name } =
            self;
        name.as_deref().map(str::parse::<Name>).transpose()?;
        let repo = repo.as_deref().map(repo::remote).transpose()?.map(|remote| remote.url().into());
        r#ref.clone().map(GitRef::try_from).transpose()?;
        let dir = dir.map(path::absolute).transpose().map_err(|error| {
            Code::InvalidRequest.error(format_args!("can't resolve --dir: {error}; give an absolute path"))
        })?;
        let dir_as_seen = match dir.as_deref().map(|dir| workspace::survey(dir, writable_git)).transpose() {
            // The daemon may see more than its caller.
            Err(error) if error.code == Code::PermissionDenied => None,
            seen => seen?,
        };
        launch::ensure_daemon(client, console).await?;
        let key = Some(limits::random_key());
        let mut open = Open {
            agent,
            repo,
            r#ref,
            cached,
            no_submodules,
            uploads: Vec::new(),
            image,
            profile,
            name,
            dir,
            writable_git,
            dir_as_seen,
            key,
        };
        // Uploads don't outlive a restart of the daemon, so they may be needed twice.
        for _ in 0..2 {
            match client.ask(&ActorPath::sessions(), &open, Retry::ForAMinute).await {
                Err(error) if error.code == Code::UploadNeeded => {
                    open.uploads = repo::upload(client, console, &open).await?;
                }
                answer => return answer,
            }
        }
        client.ask(&ActorPath::sessions(), &open, Retry::ForAMinute).await
    }
}

/// An install that was made ahead of time is news only if it failed.
fn mention_failed_install(console: Console, session: &SessionView) {
    if let Some(end) = session.last_install.as_ref().filter(|end| !end.worked() && !session.installing) {
        console.note(follow::install_verdict(&session.id, end));
    }
}

/// Open a session and print its id once it is ready
///
/// Starts a daemon if none runs, and shows the log of any install on stderr. A session without an agent takes commands but no prompts.
#[derive(Args)]
#[command(after_help = "Examples:
  berth new --agent shell --name scratch
  berth new --repo git@example.com:team/app.git --ref v1.2
  id=$(berth new --dir . --image debian:12)")]
pub struct New {
    #[command(flatten)]
    options: Options,
}

impl New {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        let mut opened = self.options.open(client, console).await?;
        mention_failed_install(console, &opened.parse()?);
        if let SessionView { id, installing: true, last_seq, .. } = opened.parse()? {
            let ctrl_c = CtrlC::catch(console, format!("detached from session {id}"))?;
            opened = follow::install(client, console, &ctrl_c, &id, last_seq).await?;
        }
        print_id(console, &opened)
    }
}

fn print_id(console: Console, opened: &Answer<SessionView>) -> Result<u8> {
    console.answer(opened, |session| format!("{}\n", session.id))?;
    Ok(exit::SUCCESS)
}

/// Open a session, run one turn, and say where the work is
///
/// Starts a daemon if none runs, and exits with the turn's code. Ctrl-C detaches and leaves the turn running.
/// With --json, stdout has the turn's events, and the last line of stderr is the session.
#[derive(Args)]
#[command(after_help = "Examples:
  berth run --agent shell 'uname -a | tee hello.txt'
  berth run --agent shell --dir . --detach - < script.sh")]
pub struct Run {
    #[command(flatten)]
    options: Options,
    /// Print the session's id and return once the turn is queued
    #[arg(short, long)]
    detach: bool,
    /// Archive the session afterwards, which frees its container and directories and keeps its work
    #[arg(long, conflicts_with = "detach")]
    rm: bool,
    /// What the agent should do, or - to read it from stdin
    prompt: String,
}

impl Run {
    pub async fn run(self, client: &Client, console: Console) -> Result<u8> {
        if self.options.agent.is_none() {
            return Err(Code::InvalidRequest.error(
                "there is no default agent; pass `--agent shell` to run the prompt as a shell script, or name \
                 an agent from the config",
            ));
        }
        let prompt = input::prompt(self.prompt, None)?;
        let ctrl_c = CtrlC::catch(console, "detached; `berth ls` shows whether a session was opened")?;
        let opened = self.options.open(client, console).await?;
        mention_failed_install(console, &opened.parse()?);
        let SessionView { id, lease, installing, last_seq, .. } = opened.parse()?;
        let session = Session::from(&id);
        let accepted = match client.send(session.actor(), &prompt).await {
            Ok(accepted) => accepted,
            Err(error) => {
                // Refused if the turn got through after all, so nothing can be lost.
                let _ = client.ask(session.actor(), &Remove { discard: false }, Retry::Never).await;
                return Err(error);
            }
        };
        if self.detach {
            return print_id(console, &opened);
        }
        let accepted = Accepted { seq: if installing { last_seq } else { accepted.seq }, ..accepted };
        let code = follow::turn(client, console, &ctrl_c, &id, accepted).await?;
        if self.rm {
            client.send(session.actor(), &Archive {}).await?;
        }
        if console.json {
            let now = client.ask(session.actor(), &Show {}, Retry::Never).await.unwrap_or(opened);
            console.print_aside(text::json_line(now.json()));
        } else if self.rm && lease.ownership == Ownership::Managed {
            console
                .note(format_args!("session {id} is archived; `berth unarchive {id}` brings its work back"));
        } else {
            console.note(format_args!("the work of session {id} is in {}", lease.root.display()));
            if lease.ownership == Ownership::Managed {
                console.note(format_args!(
                    "see it with `berth diff {id}`, and take it with `berth export {id} --into REPO`"
                ));
            }
            if !self.rm {
                console.note(format_args!(
                    "go on with `berth prompt {id} TEXT`, or end it with `berth rm {id}`"
                ));
            }
        }
        Ok(code)
    }
}

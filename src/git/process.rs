//! Runs the host's git, so that it can't prompt, can't hang and doesn't outlive whoever wanted it.

use std::{
    env, io,
    process::Stdio,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use berth_actors::model::{Code, Result, User};
use rustix::{
    process::{self, Gid, Pid, Signal, Uid},
    thread::{self, CapabilitiesSecureBits, CapabilitySet, CapabilitySets},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{Child, Command},
    time::timeout,
};

use super::{
    call::{Call, Git, Input, Output},
    stderr::Stderr,
};
use crate::chaos::crash;

/// The variables of git's own that say how to reach a remote. The others could aim it at another repository.
const GIT_KEPT: [&str; 12] = [
    "GIT_SSH",
    "GIT_SSL_",
    "GIT_HTTP_",
    "GIT_PROXY_",
    "GIT_ALLOW_PROTOCOL",
    "GIT_EXEC_PATH",
    "GIT_CONFIG_GLOBAL",
    "GIT_CONFIG_SYSTEM",
    "GIT_CONFIG_NOSYSTEM",
    "GIT_CONFIG_COUNT",
    "GIT_CONFIG_KEY_",
    "GIT_CONFIG_VALUE_",
];
const DROPPED: [&str; 6] = ["GIT_", "NOTIFY_SOCKET", "LISTEN_", "WATCHDOG_", "SSH_ASKPASS", "LANGUAGE"];
const NO_PROMPTS: [(&str, &str); 4] = [
    ("GIT_TERMINAL_PROMPT", "0"),
    // Empty, it overrides `core.askPass` too.
    ("GIT_ASKPASS", ""),
    ("SSH_ASKPASS_REQUIRE", "never"),
    ("GCM_INTERACTIVE", "never"),
];
const NO_CONFIG: [(&str, &str); 2] = [("GIT_CONFIG_NOSYSTEM", "1"), ("GIT_ATTR_NOSYSTEM", "1")];
/// An ssh master or a credential cache may keep stderr open long after git has exited.
const LAST_WORDS: Duration = Duration::from_millis(100);
/// A command that takes less than this shows no progress.
const BRIEF: Duration = Duration::from_secs(1);
const STDOUT_BYTES: u64 = 1 << 30;

pub struct HostGit;

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        // There is an id only until it is reaped, so this can't reach a stranger.
        if let Some(group) = self.0.id().and_then(|id| Pid::from_raw(id as i32)) {
            let _ = process::kill_process_group(group, Signal::KILL);
        }
    }
}

#[async_trait]
impl Git for HostGit {
    async fn run(&self, call: Call) -> Result<Output> {
        let point = crash::Point::before(|| crash::of_git(&call.arguments));
        let output = run(call).await;
        point.after();
        output.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Code::InvalidConfig
                .error("working with a repository takes git on the host; install it, or add it to PATH"),
            _ => Code::WorkspaceUnavailable.error(format_args!("can't run git: {error}")),
        })
    }
}

fn is_inherited(name: &str) -> bool {
    let among = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    among(&GIT_KEPT) || !among(&DROPPED)
}

fn command(call: &Call) -> Command {
    let mut command = Command::new("git");
    command.args(&call.arguments).current_dir("/").env_clear();
    if call.host_config {
        command.envs(env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_inherited)));
        command.envs(NO_PROMPTS);
    } else {
        command.envs(env::var_os("PATH").map(|path| ("PATH", path))).envs(NO_CONFIG);
    }
    command.env("LC_ALL", "C");
    let (user, parent) = (call.user, process::getpid());
    let detach = move || {
        // With no terminal, ssh has nowhere to ask for a password.
        process::setsid()?;
        user.map_or(Ok(()), become_user)?;
        // Only git itself moves refs, so its helpers do no harm in the moment that they outlive it.
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if process::getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
    };
    #[allow(unsafe_code)]
    // SAFETY: the closure only makes system calls. It neither allocates nor locks.
    unsafe {
        command.pre_exec(detach);
    }
    command
}

/// Keeps the one capability that gets git through the private directories above a workspace. Files that
/// are made by their owner need no chown, which would be slow and would invalidate the index.
fn become_user(user: User) -> io::Result<()> {
    let kept = CapabilitySet::DAC_OVERRIDE;
    let bits = thread::capabilities_secure_bits()?;
    thread::set_capabilities_secure_bits(bits | CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
    thread::set_thread_groups(&[])?;
    thread::set_thread_gid(Gid::from_raw(user.gid))?;
    thread::set_thread_uid(Uid::from_raw(user.uid))?;
    thread::set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable: kept })?;
    Ok(thread::configure_capability_in_ambient_set(kept, true)?)
}

async fn run(call: Call) -> io::Result<Output> {
    let mut command = command(&call);
    let (stdin, text) = match call.input {
        Input::Nothing => (Stdio::null(), String::new()),
        Input::Text(text) => (Stdio::piped(), text),
        Input::File(file) => (file.into(), String::new()),
    };
    command.stdin(stdin).stdout(call.output.map_or_else(Stdio::piped, Stdio::from)).stderr(Stdio::piped());
    let mut git = Running(command.spawn()?);
    let (stdin, stdout) = (git.0.stdin.take(), git.0.stdout.take());
    let mut pipe = git.0.stderr.take().ok_or(io::ErrorKind::BrokenPipe)?;

    let feed = async {
        if let Some(mut stdin) = stdin {
            // Its exit status says why it stopped reading.
            let _ = stdin.write_all(text.as_bytes()).await;
        }
        Ok(())
    };
    let gather = async {
        let mut bytes = Vec::new();
        if let Some(stdout) = stdout {
            stdout.take(STDOUT_BYTES).read_to_end(&mut bytes).await?;
        }
        io::Result::Ok((git.0.wait().await?, String::from_utf8_lossy(&bytes).into_owned()))
    };
    let mut ended = std::pin::pin!(async { tokio::try_join!(feed, gather) });

    let mut stderr = Stderr::new(call.progress, Instant::now() + BRIEF);
    let (mut buffer, mut open) = (vec![0; 8192], true);
    let patience = call.patience.unwrap_or(Duration::MAX);
    let (status, stdout) = loop {
        tokio::select! {
            ended = &mut ended => break ended?.1,
            read = pipe.read(&mut buffer), if open => match read? {
                0 => open = false,
                count => stderr.push(&buffer[..count]),
            },
            () = tokio::time::sleep(patience) => {
                stderr.push(format!("\nnothing happened for {patience:?}").as_bytes());
                return Ok(Output { success: false, stdout: String::new(), complaint: stderr.complaint() });
            }
        }
    };
    let drain = async {
        while let Ok(count @ 1..) = pipe.read(&mut buffer).await {
            stderr.push(&buffer[..count]);
        }
    };
    if !status.success() {
        let _ = timeout(LAST_WORDS, drain).await;
    }
    let complaint = Some(stderr.complaint()).filter(|said| !said.is_empty());
    Ok(Output { success: status.success(), stdout, complaint: complaint.unwrap_or(status.to_string()) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn git_inherits_how_to_reach_a_remote_but_not_where_to_work() {
        for name in ["HOME", "SSH_AUTH_SOCK", "https_proxy", "GIT_SSH_COMMAND", "GIT_CONFIG_GLOBAL"] {
            assert!(is_inherited(name), "{name}");
        }
        for name in ["GIT_DIR", "GIT_INDEX_FILE", "GIT_CONFIG", "GIT_ASKPASS", "NOTIFY_SOCKET", "SSH_ASKPASS"]
        {
            assert!(!is_inherited(name), "{name}");
        }
    }

    #[tokio::test]
    async fn a_silent_git_is_killed_with_its_children() {
        let (mut reader, writer) = io::pipe().unwrap();
        let call = Call {
            patience: Some(Duration::from_millis(200)),
            output: Some(std::os::fd::OwnedFd::from(writer).into()),
            ..Call::new(&["-c", "alias.hang=!sleep 600; :", "hang"])
        };
        let output = HostGit.run(call).await.unwrap();
        assert_eq!((output.success, &*output.complaint), (false, "nothing happened for 200ms"));
        // The pipe ends only when `sleep` has.
        assert_eq!(io::Read::read(&mut reader, &mut [0]).unwrap(), 0);
    }
}

//! Secrets and credentials, as any agent gets them.

use std::{fs, process::Command};

use crate::support::{Berth, Process, Session, docker};

/// Not in the transcript, the log or Docker, nor in any file of the state but the agent's own home.
#[track_caller]
pub fn assert_nowhere(session: &Session, secret: &str) {
    let inspected = docker::inspect(&session.container()).to_string();
    for text in [format!("{:?}", session.transcript()), session.berth.log(), inspected] {
        assert!(!text.contains(secret), "{text}");
    }
    let mut grep = Command::new("grep");
    grep.args(["-rlF", "--exclude-dir=home", "--exclude-dir=bin", secret]).arg(&session.berth.home);
    Process::spawn(&mut grep).finish().exits(1);
}

#[test]
fn an_env_file_reaches_the_agent_and_nothing_else() {
    let berth =
        Berth::setup().config("[profiles.default]\nenv_file = '~/env'\ncredentials = '~/keys'").start();
    let env_file = berth.dir("user").join("env");
    fs::write(&env_file, "MODE=production\nDEPLOY_TOKEN=dummy-token-value").unwrap();
    fs::write(berth.dir("user/keys").join("login"), "from the host\n").unwrap();
    let session = berth.open();
    let gate = session.gate();
    session.queue(&format!(
        "cat /credentials/login; touch /credentials/new; printf \"$MODE %.9s\" $DEPLOY_TOKEN; {gate}; \
         printf '%s dummy' ${{DEPLOY_TOKEN#dummy-tok}}"
    ));
    session.await_output(1, "production ");
    gate.open();
    let transcript = session.await_turn(1);
    transcript.assert_completed(1, "from the host\nproduction *** dummy");
    assert!(transcript.stderr(1).contains("Read-only"));
    assert_nowhere(&session, "dummy-token-value");

    fs::write(&env_file, "MODE=production\ndummy-pasted-alone").unwrap();
    let refused = session.await_turn(session.queue("true"));
    assert!(refused.finish(2)["reason"].as_str().unwrap().contains("line 2 of the env_file"));
    assert_nowhere(&session, "dummy-pasted-alone");
}

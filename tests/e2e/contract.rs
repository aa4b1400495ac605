//! The contract that the simulation's fake engine keeps, against Docker and the real worker.

use berth::{
    docker::{DockerEngine, Setup},
    layout::StateDir,
};
use berth_actors::{container::contract, model::User};
use rustix::process::{getegid, geteuid};

use crate::support::{Berth, string};

#[tokio::test]
async fn docker_keeps_the_contract() {
    // A daemon makes the installation and the session's directories, and then gets out of the way.
    let berth = Berth::start();
    let session = berth.open();
    let (install, build) = (session.install(), string(&berth.status("/")["build"]));
    berth.cli(&["sleep", &session.id]).ok();
    berth.stop();

    let state = StateDir::new(berth.home.clone());
    let worker_binary = state.current_binary().read_link().unwrap();
    let daemon_user = User { uid: geteuid().as_raw(), gid: getegid().as_raw() };
    let engine = DockerEngine::new(Setup { state, install, build, worker_binary, daemon_user });
    contract::check(&engine, session.id.parse().unwrap(), daemon_user.unprivileged()).await;
}

//! What Docker is asked to create, and the files that must exist before it can.

use std::{
    fs::{self, Permissions},
    io::{self, Write},
    num::NonZero,
    os::unix::fs::PermissionsExt,
    path::Path,
    thread,
};

use berth_actors::{
    limits,
    model::{Code, Error, Result, SessionId},
    network::Network,
    ports::ContainerSpec,
};
use bollard::models::{
    ContainerCreateBody, EndpointSettings, HealthConfig, HostConfig, HostConfigLogConfig, Mount,
    NetworkingConfig, RestartPolicy, RestartPolicyNameEnum,
};

use super::{Setup, gateway, identity::GATEWAY_CLIENT, mounts::Mounts};
use crate::{
    gateway::{Files, relay},
    layout::inside,
    link, worker, workspace,
};

const HOSTNAME: &str = "berth";
const HOSTS: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n127.0.1.1\tberth\n";
/// Docker would otherwise pass on to the host's name server what it can't answer, past any policy.
pub const NO_NAME_SERVER: &str = "127.0.0.1";
const CPU_PERIOD_MICROSECONDS: i64 = 100_000;

/// Blocks on the disk.
pub fn prepare(setup: &Setup, session: &SessionId, spec: &ContainerSpec) -> Result<ContainerCreateBody> {
    let mounts = Mounts::plan(setup, session, spec)?;
    let run = setup.state.run(session, spec.generation);
    workspace::make_container_dir(&run, spec.user, setup.daemon_user)
        .and_then(|()| link::prepare(&run))
        .map_err(|error| unwritable(&run, error))?;
    let cache = setup.state.dep_cache(&spec.lease, &spec.profile, spec.user);
    workspace::make_dep_cache(&setup.state, &cache, spec.user, setup.daemon_user)
        .map_err(|error| unwritable(&cache, error))?;
    let hosts = setup.state.hosts();
    write_hosts(setup.state.path(), &hosts).map_err(|error| unwritable(&hosts, error))?;
    if let Network::Allow(_) = spec.network {
        Files::of(&setup.state).issue_pass(session, &spec.profile).map_err(gateway::unwritable)?;
    }
    let mut body = body(setup, session, spec, mounts, cores());
    body.env.get_or_insert_default().extend(crate::dep_cache::environment());
    connect(&mut body, spec);
    Ok(body)
}

pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
}

pub fn unwritable(path: &Path, error: io::Error) -> Error {
    Code::WorkspaceUnavailable.error(format_args!(
        "can't prepare {path:?}: {error}; check the state directory's permissions and free space"
    ))
}

/// Gives a container that has no network the one that its profile asks for.
fn connect(body: &mut ContainerCreateBody, spec: &ContainerSpec) {
    match &spec.stack {
        Some(stack) => attach(body, &stack.name, HOSTNAME, &spec.network),
        None if spec.network == Network::Bridge => {
            body.network_disabled = None;
            body.host_config.get_or_insert_default().network_mode = Some("bridge".into());
        }
        None => {}
    }
    if spec.network == Network::Bridge {
        return;
    }
    let (entrypoint, hosts) =
        (body.entrypoint.get_or_insert_default(), spec.stack.as_ref().map(|it| &it.hosts[..]));
    entrypoint.extend(relay::options(&spec.network, &spec.profile));
    entrypoint.extend(hosts.map(|_| relay::NEIGHBOURS.into()));
    body.env.get_or_insert_default().extend(relay::environment("127.0.0.1", hosts.unwrap_or_default()));
    if let Network::Allow(_) = spec.network {
        body.labels.get_or_insert_default().insert(GATEWAY_CLIENT.0.into(), GATEWAY_CLIENT.1.into());
    }
}

/// Puts a container on a stack's network, under this name.
pub fn attach(body: &mut ContainerCreateBody, network: &str, name: &str, policy: &Network) {
    let endpoint = EndpointSettings { aliases: Some(vec![name.into()]), ..Default::default() };
    body.networking_config =
        Some(NetworkingConfig { endpoints_config: Some([(network.into(), endpoint)].into()) });
    body.network_disabled = None;
    let host = body.host_config.get_or_insert_default();
    host.network_mode = Some(network.into());
    host.dns = (*policy != Network::Bridge).then(|| vec![NO_NAME_SERVER.into()]);
}

fn write_hosts(directory: &Path, path: &Path) -> io::Result<()> {
    if fs::read(path).is_ok_and(|present| present == HOSTS.as_bytes()) {
        return Ok(());
    }
    let mut draft = tempfile::NamedTempFile::new_in(directory)?;
    draft.write_all(HOSTS.as_bytes())?;
    draft.as_file().set_permissions(Permissions::from_mode(0o644))?;
    // Replacing a good file could pull it from under a container that is starting.
    match draft.persist_noclobber(path) {
        Err(taken) if !fs::read(path).is_ok_and(|present| present == HOSTS.as_bytes()) => {
            taken.file.persist(path).map(drop).map_err(|failure| failure.error)
        }
        _ => Ok(()),
    }
}

fn body(
    setup: &Setup,
    session: &SessionId,
    spec: &ContainerSpec,
    mounts: Mounts,
    cores: usize,
) -> ContainerCreateBody {
    ContainerCreateBody {
        image: Some(spec.image.to_string()),
        labels: Some(setup.install().agent_labels(session, spec.generation)),
        hostname: Some(HOSTNAME.into()),
        user: Some(format!("{}:{}", spec.user.uid, spec.user.gid)),
        // An entrypoint also displaces the image's command.
        entrypoint: Some(worker::command_line(&setup.build, &mounts.owned)),
        working_dir: Some(inside::WORKSPACE.into()),
        env: Some(vec![format!("HOME={}", inside::HOME)]),
        healthcheck: Some(HealthConfig { test: Some(vec!["NONE".into()]), ..Default::default() }),
        stop_signal: Some("SIGTERM".into()),
        // The network `none` alone still gets a sandbox from the engine, which doubles the time to start.
        // Without one, loopback is up but /etc/hosts is empty, so Berth mounts its own.
        network_disabled: Some(true),
        host_config: Some(confinement(spec.memory, mounts.list, cores)),
        ..Default::default()
    }
}

pub fn confinement(memory: u64, mounts: Vec<Mount>, cores: usize) -> HostConfig {
    let memory = i64::try_from(memory).unwrap_or(i64::MAX);
    let log_limits = [("max-size".into(), "1m".into()), ("max-file".into(), "2".into())];
    HostConfig {
        network_mode: Some("none".into()),
        init: Some(true),
        cap_drop: Some(vec!["ALL".into()]),
        security_opt: Some(vec!["no-new-privileges".into()]),
        log_config: Some(HostConfigLogConfig {
            typ: Some("json-file".into()),
            config: Some(log_limits.into()),
        }),
        restart_policy: Some(RestartPolicy { name: Some(RestartPolicyNameEnum::NO), ..Default::default() }),
        memory: Some(memory),
        memory_swap: Some(memory),
        pids_limit: Some(limits::CONTAINER_PIDS),
        // Unlike `NanoCpus`, a quota is no error where the kernel can't enforce it.
        cpu_period: Some(CPU_PERIOD_MICROSECONDS),
        cpu_quota: Some(CPU_PERIOD_MICROSECONDS * cores as i64),
        mounts: Some(mounts),
        ..Default::default()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{super::mounts::tests::Fixture, *};

    #[test]
    fn the_container_is_confined_and_runs_only_the_worker() {
        let Fixture { setup, spec, .. } = &Fixture::borrowing();
        let session = spec.lease.id();
        let mounts = Mounts::plan(setup, session, spec).unwrap();
        let mut body = serde_json::to_value(body(setup, session, spec, mounts, 3)).unwrap();

        body["HostConfig"].as_object_mut().unwrap().remove("Mounts").unwrap();
        let confinement = json!({
            "NetworkMode": "none",
            "Init": true,
            "CapDrop": ["ALL"],
            "SecurityOpt": ["no-new-privileges"],
            "LogConfig": {"Type": "json-file", "Config": {"max-size": "1m", "max-file": "2"}},
            "RestartPolicy": {"Name": "no"},
            "Memory": spec.memory,
            "MemorySwap": spec.memory,
            "PidsLimit": 8192,
            "CpuPeriod": 100_000,
            "CpuQuota": 300_000,
        });
        assert_eq!(body["HostConfig"], confinement);
        assert_eq!(body["User"], "1000:100");
        assert_eq!(body["Entrypoint"][0], inside::BINARY);
        assert_eq!(body["Healthcheck"]["Test"], json!(["NONE"]));
        assert_eq!(body["Env"], json!(["HOME=/home/berth"]));
    }

    #[test]
    fn a_damaged_hosts_file_is_repaired_and_readable_by_any_user() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("hosts");
        fs::write(&path, "").unwrap();
        write_hosts(directory.path(), &path).unwrap();
        assert!(fs::read_to_string(&path).unwrap().ends_with(&format!("\t{HOSTNAME}\n")));
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o644);
    }
}

//! A way to a server that listens only on its service's own loopback, where the relay can't reach it.
//!
//! Each connection is one process in the service's container, so there is nothing to mend after a restart.

use std::{io, time::Duration};

use berth_actors::{
    model::{Code, Result},
    ports::Connection,
    suggest,
};
use bollard::{
    container::LogOutput,
    exec::{StartExecOptions, StartExecResults},
    models::{ContainerSummary, ExecConfig},
};
use futures_util::{TryStreamExt, future};
use tokio_util::io::StreamReader;

use super::{
    DockerStack,
    containers::{id, is_running, service_name},
};
use crate::{docker::client::call, tunnel::stdio};

const CONNECT_WITHIN: Duration = Duration::from_secs(20);

impl DockerStack {
    pub(super) async fn connect_from_inside(&self, service: &str, port: u16) -> Result<Connection> {
        let container = running_container(&self.containers().await?, service)?;
        let api = self.client.api().await?;
        let config = ExecConfig {
            cmd: Some(stdio::command_line(port)),
            working_dir: Some("/".into()),
            attach_stdin: Some(true),
            attach_stdout: Some(true),
            ..Default::default()
        };
        let exec = call("enter a service", api.create_exec(&container, config)).await?;
        let started = call("enter a service", api.start_exec(&exec.id, Some(StartExecOptions::default())));
        let StartExecResults::Attached { output, input } = started.await? else {
            return Err(Code::DockerFailed.error("Docker did not attach to the tunnel"));
        };
        let bytes = output.map_err(io::Error::other).try_filter_map(|frame| {
            future::ok(if let LogOutput::StdOut { message } = frame { Some(message) } else { None })
        });
        let mut connection: Connection = Box::new(tokio::io::join(StreamReader::new(bytes), input));
        (tokio::time::timeout(CONNECT_WITHIN, stdio::await_connection(&mut connection)).await)
            .map_err(|_| Code::UpstreamUnavailable.error("the tunnel into its container timed out"))??;
        Ok(connection)
    }
}

fn running_container(containers: &[ContainerSummary], service: &str) -> Result<String> {
    let mut replicas = containers.iter().filter(|it| service_name(it) == Some(service)).peekable();
    if replicas.peek().is_none() {
        let hint = suggest::hint(service, containers.iter().filter_map(service_name));
        return Err(Code::UpstreamUnavailable.error(format_args!("there is no such service; {hint}")));
    }
    (replicas.find(|it| is_running(it)).map(|it| id(it).into()))
        .ok_or_else(|| Code::UpstreamUnavailable.error("the service is not running"))
}

//! The services' output, followed through restarts and replacements.

use std::{collections::HashMap, time::Duration};

use berth_actors::{
    model::{Code, OutputStream, Result},
    ports::{LogLine, LogRequest},
    suggest,
};
use bollard::{Docker, container::LogOutput, models::ContainerSummary, query_parameters::LogsOptions};
use futures_util::{
    StreamExt, future,
    stream::{self, BoxStream, SelectAll},
};
use jiff::Timestamp;
use tokio::time::{Interval, MissedTickBehavior};

use super::{
    DockerStack,
    containers::{id, is_running, service_name},
};

const LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// A container's id with its next line, or with none at the end of its log.
type Item = (String, Option<LogLine>);

struct Follower {
    stack: DockerStack,
    request: LogRequest,
    /// By container: whether its log is open, and the time of the last line that was passed on.
    seen: HashMap<String, (bool, Option<Timestamp>)>,
    open: SelectAll<BoxStream<'static, Item>>,
    looks: Interval,
}

pub async fn open(stack: DockerStack, request: LogRequest) -> Result<BoxStream<'static, Result<LogLine>>> {
    let containers = stack.containers().await?;
    let names = || containers.iter().filter_map(service_name);
    if let Some(wanted) = request.service.as_deref().filter(|&wanted| names().all(|name| name != wanted)) {
        let hint = match names().next() {
            Some(_) => suggest::hint(wanted, names().map(String::from)),
            None => "the session has none".into(),
        };
        return Err(Code::InvalidRequest.error(format_args!("there is no service {wanted:?}; {hint}")));
    }
    let mut looks = tokio::time::interval_at(tokio::time::Instant::now() + LOOK_INTERVAL, LOOK_INTERVAL);
    looks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut follower = Follower { stack, request, seen: HashMap::new(), open: SelectAll::new(), looks };
    follower.take_up(&containers).await?;
    // Whatever starts from here on is shown whole.
    follower.request.tail = None;
    Ok(stream::try_unfold(follower, async |mut it| Ok(it.next().await?.map(|line| (line, it)))).boxed())
}

impl Follower {
    async fn take_up(&mut self, containers: &[ContainerSummary]) -> Result<()> {
        let (api, request) = (self.stack.client.api().await?, &self.request);
        for container in containers {
            let is_wanted = |name: &&str| request.service.as_deref().is_none_or(|wanted| wanted == *name);
            let Some(service) = service_name(container).filter(is_wanted) else { continue };
            let after = match self.seen.get(id(container)) {
                Some((false, last)) if is_running(container) => *last,
                Some(_) => continue,
                None => request.after,
            };
            self.seen.insert(id(container).into(), (true, after));
            self.open.push(read(&api, id(container), service, LogRequest { after, ..request.clone() }));
        }
        Ok(())
    }

    async fn next(&mut self) -> Result<Option<LogLine>> {
        loop {
            tokio::select! {
                Some((container, line)) = self.open.next() => {
                    let (is_open, last) = self.seen.entry(container).or_default();
                    match line {
                        Some(line) => return Ok(Some(line).inspect(|line| *last = Some(line.time))),
                        None => *is_open = false,
                    }
                }
                _ = self.looks.tick(), if self.request.follow => {
                    let containers = self.stack.containers().await?;
                    self.take_up(&containers).await?;
                }
                else => return Ok(None),
            }
        }
    }
}

fn read(api: &Docker, container: &str, service: &str, request: LogRequest) -> BoxStream<'static, Item> {
    let LogRequest { tail, after, follow, .. } = request;
    let tail = tail.map_or("all".into(), |lines| lines.to_string());
    let options =
        LogsOptions { follow, stdout: true, stderr: true, timestamps: true, tail, ..Default::default() };
    // A container that is being removed ends its log with an error.
    let frames = api.logs(container, Some(options)).scan((), |(), frame| future::ready(frame.ok()));
    let (container, service) = (container.to_owned(), service.to_owned());
    let lines = frames.filter_map(move |frame| {
        future::ready(parse(&service, &frame).filter(|line| after.is_none_or(|after| line.time > after)))
    });
    lines.map(Some).chain(stream::iter([None])).map(move |line| (container.clone(), line)).boxed()
}

fn parse(service: &str, frame: &LogOutput) -> Option<LogLine> {
    let line = String::from_utf8_lossy(frame.as_ref());
    let (time, text) = line.split_once(' ')?;
    let is_stderr = matches!(frame, LogOutput::StdErr { .. });
    Some(LogLine {
        time: time.parse().ok()?,
        service: service.into(),
        stream: if is_stderr { OutputStream::Stderr } else { OutputStream::Stdout },
        text: text.trim_end_matches(['\r', '\n']).into(),
    })
}

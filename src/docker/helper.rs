//! Short-lived containers that each do one chore.
//!
//! A helper ends when its lifeline closes, and the engine then removes it, so none runs on after the daemon.
//! Its scratch directory is made first and removed last, so that says which helpers may have left something.

use std::{
    collections::HashMap,
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::Path,
    sync::{Arc, Mutex, PoisonError, Weak},
    time::Duration,
};

use berth_actors::{
    chore::{Chore, Finished},
    limits,
    model::{Code, ImageId, ProgressSink, Result, SessionId, User},
    ports::ChoreSite,
    settings::HOST_IMAGE,
};
use bollard::{
    Docker,
    errors::Error as ApiError,
    models::{ContainerCreateBody, HostConfig},
    query_parameters::{CreateContainerOptions, WaitContainerOptions},
};
use futures_util::StreamExt;
use rustix::fs::{CWD, FileType, Mode, mknodat};
use tokio_util::sync::CancellationToken;

use super::{
    Setup, blueprint,
    client::{Client, call},
    container::{CONFLICT, on_disk, remove_container},
    errors::{Failure, found},
    images::Images,
    mounts::Mounts,
};
use crate::{
    chores::{self, Order, Results, Taken},
    layout::inside,
    workspace,
};

const ORDER: &str = "order.json";
const LIFELINE: &str = "lifeline";
/// The engine may still carry out a request whose client has gone.
const STRAGGLERS_WITHIN: Duration = Duration::from_secs(2);

type Turnstile = tokio::sync::Mutex<()>;

pub struct Helpers {
    setup: Arc<Setup>,
    client: Arc<Client>,
    images: Arc<Images>,
    /// A restarted actor gets the same lock as the helper that its predecessor left to be removed.
    turnstiles: Mutex<HashMap<SessionId, Weak<Turnstile>>>,
}

impl Helpers {
    pub fn new(setup: Arc<Setup>, client: Arc<Client>, images: Arc<Images>) -> Self {
        Self { setup, client, images, turnstiles: Mutex::default() }
    }

    pub async fn run(
        self: &Arc<Self>,
        session: &SessionId,
        site: &ChoreSite,
        chore: &Chore,
    ) -> Result<Finished> {
        let alone = self.turnstile(session).lock_owned().await;
        let helper = Helper {
            image: self.images.obtain(HOST_IMAGE, site.user, &ProgressSink::default()).await?,
            api: self.client.api().await?,
            name: self.setup.install().helper_name(session),
            setup: self.setup.clone(),
            session: session.clone(),
            site: site.clone(),
            chore: chore.clone(),
        };
        // A task of its own clears up even if the caller gives up.
        let abandoned = CancellationToken::new();
        let _wanted = abandoned.clone().drop_guard();
        let helpers = self.clone();
        let task = tokio::spawn(async move {
            let _alone = alone;
            Arc::new(helper).run(abandoned).await.inspect_err(|error| {
                if error.code == Code::DockerUnavailable {
                    helpers.clear_up_soon();
                }
            })
        });
        task.await.map_err(|error| Code::Internal.error(error))?
    }

    /// Removes what is left of helpers that a crash or an outage cut off. It is due after each of those.
    pub fn clear_up_soon(self: &Arc<Self>) {
        let helpers = self.clone();
        tokio::spawn(async move {
            tokio::time::sleep(STRAGGLERS_WITHIN).await;
            let state = helpers.setup.state.clone();
            for session in on_disk(move || workspace::with_scratch(&state)).await.unwrap_or_default() {
                if let Err(error) = helpers.clear_up(session.clone()).await {
                    tracing::debug!(%session, cause = %error, "a helper's leftovers stay for now");
                }
            }
        });
    }

    async fn clear_up(&self, session: SessionId) -> Result<()> {
        // A helper that is at work clears up by itself, and may take long.
        let Ok(_alone) = self.turnstile(&session).try_lock_owned() else { return Ok(()) };
        dismiss(&self.client.api().await?, &self.setup.install().helper_name(&session)).await?;
        let state = self.setup.state.clone();
        on_disk(move || workspace::remove_scratch(&state, &session)).await
    }

    fn turnstile(&self, session: &SessionId) -> Arc<Turnstile> {
        let mut turnstiles = self.turnstiles.lock().unwrap_or_else(PoisonError::into_inner);
        turnstiles.get(session).and_then(Weak::upgrade).unwrap_or_else(|| {
            let turnstile = Arc::default();
            turnstiles.retain(|_, turnstile| turnstile.strong_count() > 0);
            turnstiles.insert(session.clone(), Arc::downgrade(&turnstile));
            turnstile
        })
    }
}

struct Helper {
    setup: Arc<Setup>,
    api: Docker,
    name: String,
    image: ImageId,
    session: SessionId,
    site: ChoreSite,
    chore: Chore,
}

struct Prepared {
    body: ContainerCreateBody,
    results: Results,
    lifeline: File,
}

impl Helper {
    async fn run(self: Arc<Self>, abandoned: CancellationToken) -> Result<Finished> {
        let result = self.clone().see_through(abandoned).await;
        if result.as_ref().is_err_and(|error| error.code == Code::DockerUnavailable) {
            return result;
        }
        let helper = self.clone();
        if let Err(error) =
            on_disk(move || workspace::remove_scratch(&helper.setup.state, &helper.session)).await
        {
            tracing::warn!(session = %self.session, "{error}");
        }
        result
    }

    async fn see_through(self: Arc<Self>, abandoned: CancellationToken) -> Result<Finished> {
        let helper = self.clone();
        let (setup, session) = (&self.setup, &self.session);
        let Prepared { mut body, results, lifeline } = on_disk(move || helper.prepare()).await?;
        let volumes = super::stack::volumes::for_chore(setup, &self.api, session, &self.chore).await?;
        body.host_config.get_or_insert_default().mounts.get_or_insert_default().extend(volumes);
        let id = self.create(body).await?;
        let ended = abandoned.run_until_cancelled(self.start_and_wait(&id)).await;
        drop(lifeline);
        dismiss(&self.api, &id).await?;
        ended.unwrap_or_else(|| Err(Code::Timeout.error("the chore was abandoned")))?;
        match on_disk(move || Ok(results.take())).await? {
            Taken::Result(result) => result,
            Taken::NoGit => Err(Code::WorkspaceUnavailable
                .error("the host has no git under /usr, which Berth needs for this: install git there")),
            Taken::Nothing => Err(Code::DockerFailed.error(
                "the helper container ended before its work did: check the host's free memory and disk space, \
                 and try again",
            )),
        }
    }

    /// Blocks on the disk.
    fn prepare(&self) -> Result<Prepared> {
        let Self { setup, session, site, chore, .. } = self;
        let mut mounts = Mounts::for_chore(setup, session, &site.lease, chore)?;
        let (user, scratch_owner) =
            if chores::needs_root(chore) { (User::ROOT, setup.daemon_user) } else { (site.user, site.user) };
        let key = limits::random_key();
        let scratch = workspace::make_scratch(&setup.state, session, &key, scratch_owner, setup.daemon_user)?;
        mounts.add_scratch(&scratch)?;

        let run = Path::new(inside::RUN);
        let order = Order {
            session: session.clone(),
            chore: chore.clone(),
            results: Results::named(run, &key),
            temporary: "/tmp".into(),
            owned: mounts.owned,
            lifeline: Some(run.join(LIFELINE)),
        };
        let lifeline = furnish(&scratch, &order).map_err(|error| blueprint::unwritable(&scratch, error))?;
        let body = ContainerCreateBody {
            image: Some(self.image.to_string()),
            labels: Some(setup.install().helper_labels(session)),
            user: Some(format!("{}:{}", user.uid, user.gid)),
            entrypoint: Some(chores::command_line(Some(&run.join(ORDER)))),
            env: Some(vec![format!("HOME={}", inside::HOME)]),
            network_disabled: Some(true),
            host_config: Some(HostConfig {
                auto_remove: Some(true),
                cap_add: Some(capabilities(chore).iter().map(|&name| name.into()).collect()),
                ..blueprint::confinement(site.memory, mounts.list, blueprint::cores())
            }),
            ..Default::default()
        };
        Ok(Prepared { body, results: Results::named(scratch, &key), lifeline })
    }

    async fn create(&self, body: ContainerCreateBody) -> Result<String> {
        let create = || {
            let options = CreateContainerOptions { name: Some(self.name.clone()), ..Default::default() };
            call("create a helper container", self.api.create_container(Some(options), body.clone()))
        };
        let created = match create().await {
            Err(failure) if failure.status() == Some(CONFLICT) => {
                dismiss(&self.api, &self.name).await?;
                create().await
            }
            created => created,
        };
        Ok(created.map_err(Failure::into_launch_error)?.id)
    }

    async fn start_and_wait(&self, id: &str) -> Result<()> {
        let started = call("start a helper container", self.api.start_container(id, None)).await;
        started.map_err(Failure::into_launch_error)?;
        wait(&self.api, id, "removed").await
    }
}

async fn wait(api: &Docker, id: &str, condition: &str) -> Result<()> {
    let options = WaitContainerOptions { condition: condition.into() };
    match api.wait_container(id, Some(options)).next().await {
        // The report says more than an exit code does.
        None | Some(Ok(_) | Err(ApiError::DockerContainerWaitError { .. })) => Ok(()),
        Some(Err(error)) => {
            Ok(found::<()>(Err(Failure::new("wait for a helper container", error))).map(drop)?)
        }
    }
}

/// Removes a helper whose lifeline is closed, after it has had the time to end by itself.
async fn dismiss(api: &Docker, id: &str) -> Result<()> {
    let _ = tokio::time::timeout(chores::GRACE, wait(api, id, "not-running")).await;
    remove_container(api, id).await
}

fn capabilities(chore: &Chore) -> &'static [&'static str] {
    match chore {
        Chore::Pack | Chore::HandOver { .. } => &["CHOWN", "DAC_OVERRIDE"],
        Chore::Unpack => &["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID"],
        _ => &[],
    }
}

/// Puts the order and the lifeline in a scratch directory, and returns the daemon's end of the lifeline.
fn furnish(scratch: &Path, order: &Order) -> io::Result<File> {
    let (order_path, lifeline) = (scratch.join(ORDER), scratch.join(LIFELINE));
    fs::write(&order_path, order.to_json())?;
    mknodat(CWD, &lifeline, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0)?;
    for path in [&order_path, &lifeline] {
        // The helper may run as another user.
        fs::set_permissions(path, Permissions::from_mode(0o644))?;
    }
    File::options().read(true).write(true).open(lifeline)
}

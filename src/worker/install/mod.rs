//! Decides whether the workspace needs an install, and runs one at a time.

mod inputs;
mod run;

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    thread,
    time::Duration,
};

use berth_actors::{
    model::{Code, FinishedInstall, RepoConfig, Result},
    protocol::{InstallPlan, InstallSite, WorkerEventKind, WorkerStatus},
};
use tokio::{sync::oneshot, task::spawn_local};
use tokio_util::sync::CancellationToken;

use self::run::Run;
use super::{
    agents::{Agents, mask::Masks},
    spawn::Spawner,
    spool::Spool,
};
use crate::{chores::installed, config, wire::one_line};

/// For each look at git's status, which a filter or a pipe in the workspace can hang.
const GIT_WITHIN: Duration = Duration::from_secs(60);

pub struct Installer {
    spool: Rc<Spool>,
    spawner: Rc<Spawner>,
    agents: Rc<Agents>,
    grace: Duration,
    /// Whether nothing but installs has run here, so that each change to a file is an install's.
    is_alone: Cell<bool>,
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    /// Interrupts the install in hand.
    running: Option<CancellationToken>,
    /// The inputs as the last install left them. One that failed is not tried again until they change.
    tried: Option<String>,
    last: Option<FinishedInstall>,
    forced: Vec<String>,
    /// The inputs for which the transcript has asked for consent.
    asked: Option<String>,
    /// What the transcript was last told about berth.toml.
    complaints: Vec<String>,
}

impl Installer {
    pub fn new(spool: Rc<Spool>, spawner: Rc<Spawner>, agents: Rc<Agents>, grace: Duration) -> Rc<Self> {
        Rc::new(Self { spool, spawner, agents, grace, is_alone: Cell::new(true), state: RefCell::default() })
    }

    pub fn add_to(&self, status: WorkerStatus) -> WorkerStatus {
        WorkerStatus {
            install_running: Some(self.is_running()),
            last_install: self.state.borrow().last.clone(),
            has_repo_config: Some(
                self.spawner.workspace.join(config::REPO_CONFIG).symlink_metadata().is_ok(),
            ),
            ..status
        }
    }

    pub fn is_running(&self) -> bool {
        self.state.borrow().running.is_some()
    }

    /// Someone else may now write to the workspace.
    pub fn note_company(&self) {
        self.is_alone.set(false);
    }

    pub fn interrupt(&self) {
        self.state.borrow().running.iter().for_each(CancellationToken::cancel);
    }

    /// Begins an install if one is due. Only a forced one can fail to.
    pub async fn consider(self: &Rc<Self>, plan: InstallPlan) -> Result<()> {
        let commands = self.commands(&plan);
        if let Some(key) = plan.force.clone() {
            return self.force(key, commands?, plan);
        }
        let Some(commands) = commands.ok().filter(|_| self.is_quiet()) else { return Ok(()) };
        let inputs = self.inputs(&plan, &commands).await;
        let is_settled = self.state.borrow().tried.as_ref().or(plan.marker.as_ref()) == Some(&inputs);
        // Another caller may have got in during the wait.
        if is_settled || !self.is_quiet() {
            return Ok(());
        }
        if !plan.needs_consent {
            self.begin(commands, plan);
        } else if self.state.borrow_mut().asked.replace(inputs.clone()) != Some(inputs) {
            let text = "an install is due, and with permissions = \"ask\" it waits for you: check berth.toml and \
                        the project's scripts, then run `berth install`";
            self.spool.record(WorkerEventKind::Notice { text: text.into() });
        }
        Ok(())
    }

    fn force(self: &Rc<Self>, key: String, commands: Vec<String>, plan: InstallPlan) -> Result<()> {
        if self.state.borrow().forced.contains(&key) {
            return Ok(());
        }
        if self.agents.status().turn_active == Some(true) {
            return Err(Code::InvalidRequest.error("a turn is running; install once it has ended"));
        }
        self.state.borrow_mut().forced.push(key);
        if !self.is_running() {
            self.begin(commands, plan);
        }
        Ok(())
    }

    /// An install would pull the dependencies from under whatever the agent has running.
    fn is_quiet(&self) -> bool {
        let WorkerStatus { turn_active, self_wake_active, background_tasks, .. } = self.agents.status();
        !self.is_running()
            && (turn_active, self_wake_active, background_tasks) == (Some(false), Some(false), Some(0))
    }

    /// Fails if there are none. The transcript hears of each fault in berth.toml once.
    fn commands(&self, plan: &InstallPlan) -> Result<Vec<String>> {
        let (commands, complaints) = match config::read_repo_config(&self.spawner.workspace) {
            Ok(RepoConfig { install, warnings, .. }) => {
                (Ok(install.unwrap_or_else(|| plan.commands.clone())), warnings)
            }
            Err(error) => {
                (Err(Code::InvalidRequest.error(&error)), vec![format!("nothing is installed: {error}")])
            }
        };
        let known = &mut self.state.borrow_mut().complaints;
        for text in complaints.iter().filter(|text| !known.contains(text)) {
            self.spool.record(WorkerEventKind::Notice { text: one_line(text) });
        }
        *known = complaints;
        Some(commands?).filter(|commands| !commands.is_empty()).ok_or_else(|| {
            Code::InvalidRequest
                .error("there is nothing to install; set `install` in berth.toml or the profile")
        })
    }

    async fn inputs(&self, plan: &InstallPlan, commands: &[String]) -> String {
        let (workspace, image, commands) =
            (self.spawner.workspace.clone(), plan.image.clone(), commands.to_vec());
        aside(move || inputs::digest(&workspace, &image, &commands)).await.unwrap_or_default()
    }

    fn begin(self: &Rc<Self>, commands: Vec<String>, plan: InstallPlan) {
        let (stop, mut masks, mut shown) = (CancellationToken::new(), Masks::default(), commands.clone());
        masks.learn(&plan.env);
        shown.iter_mut().for_each(|command| masks.text(command));
        self.state.borrow_mut().running = Some(stop.clone());
        self.spool.record(WorkerEventKind::InstallStarted { commands: shown });
        spawn_local(self.clone().install(commands, plan, masks, stop));
    }

    async fn install(
        self: Rc<Self>,
        commands: Vec<String>,
        plan: InstallPlan,
        masks: Masks,
        stop: CancellationToken,
    ) {
        let workspace = self.spawner.workspace.clone();
        let mut earlier = None;
        if plan.workspace == InstallSite::Fresh && self.is_alone.get() {
            let workspace = workspace.clone();
            earlier = ask_git(move || installed::Changes::of(&workspace)).await;
        }
        let run =
            Run { spool: &self.spool, spawner: &self.spawner, plan: &plan, masks: &masks, grace: self.grace };
        let end = run.all(&commands, &stop).await;
        if plan.workspace != InstallSite::Borrowed {
            let earlier = earlier.filter(|_| self.is_alone.get());
            ask_git(move || installed::set_aside(&workspace, earlier)).await;
        }
        // Taken afterwards, since an install may write its own lock file.
        let inputs = self.inputs(&plan, &commands).await;
        let state = &mut *self.state.borrow_mut();
        let marker = end.worked().then(|| inputs.clone());
        (state.running, state.tried, state.last) = (None, Some(inputs), Some(end.clone()));
        self.spool.record(WorkerEventKind::InstallFinished { end, marker });
    }
}

/// Without an answer, as in an image that has no git, what the install wrote counts as work.
async fn ask_git<T: Send + 'static>(work: impl FnOnce() -> anyhow::Result<T> + Send + 'static) -> Option<T> {
    tokio::time::timeout(GIT_WITHIN, aside(work)).await.ok()??.ok()
}

/// Not on the runtime's blocking pool, which the worker would have to wait for when it stops.
async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (sender, result) = oneshot::channel();
    thread::Builder::new().spawn(move || sender.send(work()).ok()).ok()?;
    result.await.ok()
}

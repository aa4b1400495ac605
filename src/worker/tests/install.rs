use berth_actors::model::{Code, FinishedInstall};

use super::*;

fn plan(commands: &[&str]) -> InstallPlan {
    InstallPlan {
        commands: commands.iter().map(ToString::to_string).collect(),
        env: Default::default(),
        image: "image".into(),
        marker: None,
        timeout: PATIENCE * 2,
        workspace: InstallSite::Borrowed,
        force: None,
        needs_consent: false,
    }
}

impl Rig {
    async fn installs(&self, plan: &InstallPlan) -> bool {
        let before = self.status().await.last_seq;
        self.link.install(plan).await.unwrap().last_seq > before
    }

    /// The end of the install with this number, counted from 1, and its marker.
    async fn install_end(&mut self, number: usize) -> (FinishedInstall, Option<String>) {
        self.follow_until(|rig| {
            let mut ends = rig.seen.iter().filter_map(|event| match &event.kind {
                WorkerEventKind::InstallFinished { end, marker } => Some((end.clone(), marker.clone())),
                _ => None,
            });
            ends.nth(number - 1)
        })
        .await
    }

    fn install_log(&self) -> String {
        let texts = self.seen.iter().filter_map(|event| match &event.kind {
            WorkerEventKind::InstallOutput { text, .. } => Some(&**text),
            _ => None,
        });
        texts.collect()
    }
}

#[tokio::test]
async fn racing_callers_get_one_install_and_no_turn_beside_it() {
    let mut rig = Rig::new().await;
    let plan = plan(&["echo ran", &await_file("go")]);
    let offers = (0..16).map(|_| rig.link.install(&plan));
    for status in futures_util::future::try_join_all(offers).await.unwrap() {
        assert_eq!(status.busy_with(), Some("an install"));
    }
    let forced = InstallPlan { force: Some("key".into()), ..plan.clone() };
    rig.link.install(&forced).await.unwrap();
    assert_eq!(rig.script(1, "true").await, Admission::Busy);

    rig.touch("go");
    assert_eq!(rig.install_end(1).await.0, FinishedInstall::COMPLETED);
    assert_eq!(rig.install_log(), "ran\n");
    assert_eq!(rig.status().await.last_install, Some(FinishedInstall::COMPLETED));
    assert!(!rig.installs(&plan).await && !rig.installs(&forced).await);

    assert_eq!(rig.script(1, &await_file("never")).await, Admission::Started);
    rig.touch("yarn.lock");
    assert!(!rig.installs(&plan).await);
    let refusal = rig.link.install(&InstallPlan { force: Some("other".into()), ..plan }).await.unwrap_err();
    assert_eq!(refusal.code, Code::InvalidRequest);
}

#[tokio::test]
async fn a_failure_has_no_marker_leaves_no_process_and_is_tried_again_only_for_a_change() {
    let mut rig = Rig::new().await;
    let plan = plan(&["setsid sleep 600 & echo $! > stray", "test -e uv.lock", "echo last"]);
    assert!(rig.installs(&plan).await);
    let (end, marker) = rig.install_end(1).await;
    assert_eq!((end.outcome, end.exit_code, marker), (Outcome::Failed, Some(1), None));
    assert_eq!(end.reason.unwrap(), "`test -e uv.lock` exited with code 1");
    assert_eq!(rig.install_log(), "");
    dies(rig.pid("stray").await).await;
    assert!(!rig.installs(&plan).await);

    rig.touch("uv.lock");
    assert!(rig.installs(&plan).await);
    assert!(rig.install_end(2).await.1.is_some());
    let helper = rig.pid("stray").await;
    assert!(is_alive(helper));
    rustix::process::kill_process(
        rustix::process::Pid::from_raw(helper as i32).unwrap(),
        rustix::process::Signal::KILL,
    )
    .unwrap();
}

#[tokio::test]
async fn an_install_that_ignores_signals_is_killed_at_its_deadline() {
    let mut rig = Rig::with(|config| config.grace = Duration::from_millis(20)).await;
    let plan = InstallPlan { timeout: Duration::from_millis(200), ..plan(&["trap '' TERM; sleep 600"]) };
    rig.link.install(&plan).await.unwrap();
    let reason = "it ran for its profile's install_timeout of 200ms";
    assert_eq!(rig.install_end(1).await, (FinishedInstall::interrupted(reason), None));
    assert_eq!(rig.status().await.busy_with(), None);
}

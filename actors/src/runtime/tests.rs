//! The supervisor, on real ractor actors and a paused clock.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use serde_json::{Value, json};

use super::*;
use crate::model::{Code, Result};

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<String>>>);

impl Log {
    fn note(&self, line: String) {
        self.0.lock().unwrap().push(line);
    }

    fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

#[derive(Clone)]
struct Plan {
    log: Log,
    children: Vec<(&'static str, Policy, Plan)>,
}

/// Notes its start and end, and does as it is told.
struct Probe {
    path: String,
    log: Log,
    task: Option<Task>,
}

impl Drop for Probe {
    fn drop(&mut self) {
        self.log.note(format!("end {}", self.path));
    }
}

impl Actor for Probe {
    const KIND: &'static str = "probe";
    type Args = Plan;

    async fn start(plan: Plan, cx: &mut Context<Self>) -> Result<Self> {
        let path = cx.me().path().to_owned();
        for (name, policy, plan) in plan.children {
            cx.start::<Self>(name, policy, plan).await?;
        }
        if path == "/stillborn" {
            return Err(Code::StoreFailed.error("no database"));
        }
        tokio::task::yield_now().await;
        plan.log.note(format!("start {path}"));
        Ok(Self { path, log: plan.log, task: None })
    }

    fn status(&self) -> Value {
        json!({ "busy": self.task.is_some() })
    }

    fn routes() -> Vec<Route<Self>> {
        vec![Route::to::<Echo>()]
    }
}

public_message! {
    /// Say it back.
    "echo" Echo { text: String } -> String
}

impl Handler<Echo> for Probe {
    async fn handle(&mut self, echo: Echo, reply: Reply<String>, _: &mut Context<Self>) -> Result<()> {
        self.log.note(format!("echo {}", echo.text));
        reply.ok(echo.text);
        Ok(())
    }
}

enum Act {
    Fail,
    Finish,
    Ask(Addr<Probe>),
    PanicInTask,
    ReplaceFinishedTask,
    SpawnChild,
}

impl Message for Act {
    type Reply = ();
}

impl Handler<Act> for Probe {
    async fn handle(&mut self, act: Act, reply: Reply<()>, cx: &mut Context<Self>) -> Result<()> {
        match act {
            Act::Fail => return Err(Code::Internal.error("told to fail")),
            Act::Finish => cx.finish(),
            Act::Ask(other) => drop(other.call(echo("asked")).await?),
            Act::PanicInTask => cx.background(async { std::panic::resume_unwind(Box::new("in a task")) }),
            Act::ReplaceFinishedTask => {
                self.task = Some(cx.task(async { echo("stale") }));
                tokio::time::sleep(Duration::from_millis(1)).await;
                self.task = Some(cx.task(async { echo("fresh") }));
            }
            Act::SpawnChild => drop(cx.start::<Self>("extra", Policy::PERMANENT, leaf(&self.log)).await?),
        }
        reply.ok(());
        Ok(())
    }
}

fn echo(text: &str) -> Echo {
    Echo { text: text.into() }
}

fn leaf(log: &Log) -> Plan {
    Plan { log: log.clone(), children: Vec::new() }
}

struct World {
    tree: Tree<Probe>,
    book: AddressBook,
    log: Log,
}

impl World {
    /// `/a` has the child `/a/leaf`. `/b` is transient and `/c` temporary.
    async fn start() -> Self {
        let (log, book) = (Log::default(), AddressBook::default());
        let a = Plan { log: log.clone(), children: vec![("leaf", Policy::PERMANENT, leaf(&log))] };
        let children = vec![
            ("a", Policy::PERMANENT, a),
            ("b", Policy::TRANSIENT, leaf(&log)),
            ("c", Policy::TEMPORARY, leaf(&log)),
        ];
        let tree = Tree::start(book.clone(), Plan { log: log.clone(), children }).await.unwrap();
        Self { tree, book, log }
    }

    fn at(&self, path: &str) -> Addr<Probe> {
        self.book.find(path).unwrap()
    }

    fn inject(&self, path: &str, fault: Fault) {
        self.book.get(path).unwrap().inject(fault);
    }

    fn vitals(&self, path: &str) -> Vitals {
        self.book.get(path).unwrap().node().vitals()
    }

    /// The clock is paused, so this returns once nothing else can happen within the time.
    async fn settle(&self) {
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn children_start_in_order_and_stop_in_reverse() {
    let mut world = World::start().await;
    assert_eq!(world.log.take(), ["start /a/leaf", "start /a", "start /b", "start /c", "start /"]);
    world.tree.stop();
    world.tree.ended().await.unwrap();
    assert_eq!(world.log.take(), ["end /c", "end /b", "end /a/leaf", "end /a", "end /"]);
    assert_eq!(world.book.tree(), []);
}

#[tokio::test(start_paused = true)]
async fn an_address_and_its_waiting_messages_survive_every_kind_of_fault() {
    let world = World::start().await;
    let b = world.at("/b");
    let faults = [
        (Fault::Kill, "killed"),
        (Fault::Panic, "panicked: an injected panic"),
        (Fault::Hang, "hung for 5s"),
        (Fault::Error, "an injected error"),
    ];
    for (count, (fault, cause)) in (1..).zip(faults) {
        world.inject("/b", fault);
        let (first, second) = (b.call(echo("1")), b.call(echo("2")));
        assert_eq!((first.await.unwrap(), second.await.unwrap()), ("1".into(), "2".into()));
        let vitals = world.vitals("/b");
        assert_eq!((vitals.restarts, vitals.last_failure.as_deref()), (count, Some(cause)));
    }
    assert_eq!(world.vitals("/a").restarts + world.vitals("/").restarts, 0);
}

#[tokio::test(start_paused = true)]
async fn the_caller_of_the_message_in_hand_is_told_of_the_restart() {
    let world = World::start().await;
    assert_eq!(world.at("/b").call(Act::Fail).await.unwrap_err().code, Code::ActorRestarted);
    world.settle().await;
    assert_eq!(world.vitals("/b").last_failure.as_deref(), Some("told to fail"));
}

#[tokio::test(start_paused = true)]
async fn a_restarted_parent_keeps_the_addresses_of_the_children_it_starts_again() {
    let world = World::start().await;
    world.at("/a").call(Act::SpawnChild).await.unwrap();
    let (kept, dropped) = (world.at("/a/leaf"), world.at("/a/extra"));
    world.log.take();
    world.inject("/a", Fault::Kill);
    world.settle().await;

    let log = world.log.take();
    let position = |line| log.iter().position(|noted| noted == line).unwrap();
    assert!(position("end /a/leaf") < position("start /a/leaf"), "{log:?}");
    assert_eq!(kept.call(echo("x")).await.unwrap(), "x");
    assert_eq!(world.vitals("/a/leaf").restarts, 1);
    assert_eq!(dropped.call(echo("x")).await.unwrap_err().code, Code::ActorStopped);
}

#[tokio::test(start_paused = true)]
async fn waiting_for_a_hung_actor_is_not_a_hang() {
    let world = World::start().await;
    world.inject("/b", Fault::Hang);
    world.inject("/b", Fault::Hang);
    world.inject("/b", Fault::Hang);
    world.at("/a").call(Act::Ask(world.at("/b"))).await.unwrap();
    assert_eq!((world.vitals("/a").restarts, world.vitals("/b").restarts), (0, 3));
}

#[tokio::test(start_paused = true)]
async fn each_child_has_its_own_budget_and_an_exhausted_one_fails_the_root() {
    let mut world = World::start().await;
    for _ in 0..10 {
        world.at("/a").tell(Act::Fail);
        world.at("/b").tell(Act::Fail);
    }
    world.at("/a").call(echo("x")).await.unwrap();
    world.at("/b").call(echo("x")).await.unwrap();
    world.at("/b").tell(Act::Fail);
    let error = world.tree.ended().await.unwrap_err();
    assert_eq!(error.message, "the root actor failed: b keeps failing: told to fail");
}

#[tokio::test(start_paused = true)]
async fn finished_transient_and_failed_temporary_children_leave_the_tree() {
    let world = World::start().await;
    let b = world.at("/b");
    b.tell(Act::Finish);
    let behind = b.call(echo("late"));
    world.at("/a").tell(Act::Finish);
    world.inject("/c", Fault::Panic);
    assert_eq!(behind.await.unwrap_err().code, Code::ActorStopped);
    world.settle().await;
    let paths: Vec<_> = world.book.tree().into_iter().map(|vitals| vitals.path).collect();
    assert_eq!(paths, ["/", "/a", "/a/leaf"]);
    assert_eq!(world.at("/a/leaf").call(echo("x")).await.unwrap(), "x");
}

#[tokio::test(start_paused = true)]
async fn a_failed_first_start_fails_the_tree_with_its_cause() {
    let log = Log::default();
    let plan = Plan { log: log.clone(), children: vec![("stillborn", Policy::PERMANENT, leaf(&log))] };
    let error = Tree::<Probe>::start(AddressBook::default(), plan).await.err().unwrap();
    assert_eq!(error, Code::StoreFailed.error("no database"));
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_a_task_restarts_its_actor() {
    let world = World::start().await;
    world.at("/b").call(Act::PanicInTask).await.unwrap();
    world.settle().await;
    assert_eq!(world.vitals("/b").last_failure.as_deref(), Some("panicked: in a task"));
}

#[tokio::test(start_paused = true)]
async fn the_result_of_a_replaced_task_is_never_delivered() {
    let world = World::start().await;
    world.log.take();
    world.at("/b").call(Act::ReplaceFinishedTask).await.unwrap();
    world.settle().await;
    assert_eq!(world.log.take(), ["echo fresh"]);
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_nobody_waits_for_harms_nothing() {
    let world = World::start().await;
    drop(world.at("/b").call(echo("x")));
    world.settle().await;
    assert_eq!(world.vitals("/b").restarts, 0);
}

#[tokio::test(start_paused = true)]
async fn any_actor_takes_its_messages_as_json() {
    let world = World::start().await;
    let b = world.book.get("/b").unwrap();
    let send = |name, json: &str| b.clone().send(name, json.as_bytes(), Origin::default());

    assert_eq!(send("echo", r#"{"text":"hi"}"#).await.unwrap(), r#""hi""#);
    let status: Value = serde_json::from_str(&send("status", "").await.unwrap()).unwrap();
    assert_eq!((&status["path"], &status["detail"]), (&json!("/b"), &json!({ "busy": false })));
    assert_eq!(
        send("ehco", "").await.unwrap_err().message,
        r#"/b has no message "ehco"; did you mean "echo"?"#
    );
    for bad in ["", "{", r#"["hi"]"#, r#"{"text":1}"#, r#"{"text":"a","extra":1}"#] {
        assert_eq!(send("echo", bad).await.unwrap_err().code, Code::InvalidRequest, "{bad}");
    }
    let help: Vec<_> = b.messages().into_iter().map(|help| (help.name, help.description)).collect();
    assert_eq!(help[1], ("echo".into(), "Say it back.".into()));
}

/// Each entry's path and type, with its name or its cause.
async fn traced(trace: &Trace) -> Vec<String> {
    let line = |entry| {
        let entry = json!(entry);
        let words = ["path", "type", "name", "cause"].map(|field| entry[field].as_str());
        words.into_iter().flatten().collect::<Vec<_>>().join(" ")
    };
    trace.next().await.into_iter().map(line).collect()
}

#[tokio::test(start_paused = true)]
async fn a_trace_follows_a_path_through_restarts_and_shows_no_text() {
    let world = World::start().await;
    let trace = |path, recursive| world.book.get(path).unwrap().node().trace(recursive);
    let (alone, below) = (trace("/a", false), trace("/a", true));
    world.at("/a/leaf").call(echo("hunter2")).await.unwrap();
    world.at("/b").call(echo("elsewhere")).await.unwrap();
    let entries = below.next().await;
    assert_eq!(entries.len(), 3);
    assert_eq!(json!(entries[1])["fields"], json!({ "text": "<7 bytes>" }));

    world.at("/a").call(Act::Fail).await.unwrap_err();
    world.settle().await;
    world.at("/a").tell(echo("unasked"));
    world.at("/a").call(echo("asked")).await.unwrap();
    let expected = [
        "/a tracing",
        "/a message Act",
        "/a unanswered Act",
        "/a failed told to fail",
        "/a started",
        "/a message Echo",
        "/a message Echo",
        "/a reply Echo",
    ];
    assert_eq!(traced(&alone).await, expected);
}

#[tokio::test(start_paused = true)]
async fn a_slow_reader_of_a_trace_gets_a_gap_and_delays_nobody() {
    let world = World::start().await;
    let (b, trace) = (world.at("/b"), world.book.get("/b").unwrap().node().trace(false));
    for _ in 0..trace::BACKLOG {
        b.call(echo("")).await.unwrap();
    }
    let entries = trace.next().await;
    assert_eq!(entries.len(), trace::BACKLOG + 1);
    assert_eq!(entries[trace::BACKLOG].kind, TraceKind::Gap { dropped: trace::BACKLOG as u64 + 1 });
    b.call(echo("")).await.unwrap();
    assert_eq!(traced(&trace).await, ["/b message Echo", "/b reply Echo"]);
}

#[test]
fn nothing_is_described_for_a_path_that_nobody_traces() {
    let taps = Arc::new(trace::Taps::default());
    let trace = taps.open("/a", true);
    taps.note("/ab", || unreachable!());
    drop(trace);
    taps.note("/a", || unreachable!());
}

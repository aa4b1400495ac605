use super::{Names, Web, setup};
use crate::support::docker;

#[test]
fn services_have_the_sessions_policy_even_with_no_agent_container_and_no_daemon() {
    let (names, web) = (Names::start(), Web::start());
    let berth = setup(&names, "['site.test']").start();
    berth.provide_compose();
    let file = format!("services:\n  job: {{image: {}, command: sleep 600}}\n", berth.redis_image());
    let session = berth.open_with(&["--repo", &berth.repo_with_services(&[("compose.yaml", &file)]).path]);
    let job = session.await_service("job", "running");
    let url = |host| format!("http://{host}:{}/", web.port);
    assert_eq!(session.sh(&format!("curl -sS {}", url("site.test"))).text(), "hello");
    berth.cli(&["sleep", &session.id]).ok();
    berth.kill();

    let fetch = |host| docker::text(&["exec", &job, "curl", "-sS", &url(host)]);
    assert_eq!(fetch("site.test"), "hello");
    assert!(fetch("unlisted.test").starts_with("Berth refused unlisted.test"));
    assert!(!names.was_asked("unlisted"));
    assert_eq!(docker::inspect(&job)["HostConfig"]["Dns"][0], "127.0.0.1");
}

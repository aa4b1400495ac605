use super::*;

#[test]
fn a_pinned_session_comes_back_after_a_crash_and_a_reboot_and_pins_are_capped() {
    let berth = Berth::setup().config(&format!("max_pinned = 2\n{OFFLINE}")).start();
    let [crashing, rebooted, plain] = [(); 3].map(|()| berth.open());
    let await_another = |session: &Session, old: &str| {
        eventually("it has a new container", || {
            let view = session.show();
            view["state"] == "idle" && view["container"]["id"] != old
        })
    };
    berth.cli(&["sleep", &rebooted.id]).ok();
    berth.cli(&["pin", &crashing.id, &rebooted.id]).ok();
    await_another(&rebooted, "");
    berth.cli(&["pin", &crashing.id]).ok();
    berth.cli(&["pin", &plain.id]).refuses(1, &["max_pinned", "berth unpin"]);
    berth.cli(&["sleep", &crashing.id]).refuses(1, &["pinned", "berth unpin"]);
    assert_eq!(berth.text(&["ls"]).matches("idle,pinned").count(), 2);

    let container = crashing.container();
    docker::text(&["kill", &container]);
    await_another(&crashing, &container);
    berth.cli(&["unpin", &crashing.id]).ok();

    let containers = [&crashing, &rebooted, &plain].map(Session::container);
    berth.kill();
    docker::text(&[&["rm", "--force"], &containers.each_ref().map(String::as_str)[..]].concat());
    berth.serve();
    eventually("one starts with nobody asking", || !berth.containers().is_empty());
    await_another(&rebooted, &containers[1]);
    crashing.await_state("asleep");
    plain.await_state("asleep");
    assert_eq!(berth.containers(), [rebooted.container()]);

    berth.cli(&["archive", &rebooted.id]).ok();
    assert_eq!(rebooted.show()["pinned"], false);
    berth.cli(&["pin", &rebooted.id]).refuses(1, &["archived"]);
}

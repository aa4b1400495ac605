use std::{
    fs::{self, File},
    io::{self, Write},
    net::Shutdown,
    os::{fd::AsRawFd, unix::net::UnixStream},
    process::Command,
};

use super::{Names, Web, config, setup};
use crate::support::{Berth, DEADLINE, Process, Session, Value, docker, eventually, json, string};

/// A connection to the gateway, as a relay would make it.
fn call(berth: &Berth) -> UnixStream {
    let directory = File::open(berth.home.join("gateway/socket")).unwrap();
    let gateway =
        UnixStream::connect(format!("/proc/self/fd/{}/gateway.sock", directory.as_raw_fd())).unwrap();
    gateway.set_read_timeout(Some(DEADLINE)).unwrap();
    gateway
}

fn ask(berth: &Berth, greeting: &str, requests: &str) -> String {
    let mut gateway = call(berth);
    gateway.write_all(format!("{greeting}\n{requests}").as_bytes()).unwrap();
    io::read_to_string(gateway).unwrap()
}

fn secret(session: &Session) -> String {
    string(&session.sh("cat /.berth/pass").json()["secret"])
}

#[track_caller]
fn await_refusal(session: &Session, destination: &str) -> String {
    let is_it = |event: &&Value| event["destination"] == destination;
    let transcript = session.await_transcript(&format!("{destination} is refused"), |so_far| {
        so_far.of_type("network_refused").into_iter().any(|event| is_it(&event))
    });
    let refusals: Vec<_> = transcript.of_type("network_refused").into_iter().filter(is_it).collect();
    assert_eq!(refusals.len(), 1, "repeats are left out");
    string(&refusals[0]["reason"])
}

#[test]
fn curl_and_git_reach_what_a_list_names() {
    let (names, files) = (Names::start(), tempfile::tempdir().unwrap());
    let script = "git init -q r && cd r && echo cloned >note && git add . && \
                  git -c user.name=a -c user.email=a@a.test commit -qm a && git update-server-info";
    Process::spawn(Command::new("sh").args(["-c", script]).current_dir(&files)).finish().ok();
    let web = Web::serving(files.path().into());
    let port = web.port;
    let berth = setup(&names, &format!("['Site.test.', 'localhost:{port}']")).start();
    let session = berth.open();

    let site = format!("http://site.test:{port}");
    assert_eq!(session.prompt(&format!("curl -sS -H 'Host: other.test' {site}/")).text(), "hello");
    let head = web.heads().remove(0);
    assert!(
        head.starts_with("get / ") && head.contains("host: site.test") && !head.contains("proxy"),
        "{head}"
    );
    assert_eq!(session.sh(&format!("curl -sS --proxytunnel {site}/a {site}/b")).text(), "hellohello");
    assert_eq!(session.sh(&format!("git clone -q {site}/files/r/.git r && cat r/note")).text(), "cloned");
    for way in [site.clone(), format!("-p {site}"), format!("http://127.0.0.1:{port}")] {
        let upload = format!("curl -sS -H Expect: --data-binary @sent {way}/echo");
        session.sh(&format!("head -c 3000000 /dev/urandom >sent && {upload} | cmp - sent")).ok();
    }
    let own = session
        .sh(&format!("grep -q . /proc/net/if_inet6 && six=-6; curl -sS $six http://localhost:{port}/"));
    assert_eq!(own.text(), "hello");
    assert_eq!(session.sh("ls /sys/class/net | grep -c eth").stdout, "0\n");

    let mut upgraded = call(&berth);
    let upgrade = format!("GET {site}/upgrade HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n");
    write!(upgraded, "{} {}\n{upgrade}", session.id, secret(&session)).unwrap();
    let mut lines = io::BufRead::lines(io::BufReader::new(&upgraded)).map(Result::unwrap);
    assert!(lines.next().unwrap().contains("101"));
    lines.find(String::is_empty).unwrap();
    (&upgraded).write_all(b"ping\n").unwrap();
    upgraded.shutdown(Shutdown::Write).unwrap();
    assert_eq!(lines.collect::<Vec<_>>(), ["ping"]);
}

#[test]
fn a_refusal_names_the_host_and_the_setting_and_a_reload_applies_at_once() {
    let (names, web) = (Names::start(), Web::start());
    let port = web.port;
    let berth = Berth::setup().config(&names.config()).start();
    let session = berth.open();
    let fetch = |host: &str| {
        session.sh(&format!("curl -sS --noproxy '' -w %{{http_code}} http://{host}:{port}/")).text()
    };
    let reload = |network: &str| {
        berth.write_config(&config(&names, network));
        berth.send("/", "reload", json!({}));
    };

    for host in ["site.test", "localhost", "site.test"] {
        let answer = fetch(host);
        assert!(
            answer.ends_with("403") && answer.contains(&format!("{host}:{port}: it leads to")),
            "{answer}"
        );
        assert!(await_refusal(&session, &format!("{host}:{port}")).contains("profiles.default.network"));
    }
    let tunnel = session.sh(&format!("curl -sv --proxytunnel http://site.test:{port}/"));
    assert!(tunnel.stderr.contains("403 Berth refused site.test"), "{tunnel}");

    reload("['*.site.test']");
    assert!(fetch("a.site.test").contains("it leads to the host's loopback"));
    assert!(fetch("unlisted.test").contains(&format!("add \"unlisted.test:{port}\"")));
    assert!(!names.was_asked("unlisted"), "a look-up alone can carry data out");
    assert_eq!(web.heads(), [""; 0]);

    reload("['public', 'site.test', 'outside.test']");
    assert_eq!(fetch("site.test"), "hello200");
    assert!(fetch("outside.test").ends_with("there is no such host\n502"));
    reload("'none'");
    assert!(fetch("site.test").contains("is \"none\""));
}

#[test]
fn none_explains_itself_and_bridge_is_dockers_own_and_neither_has_a_gateway() {
    let (names, web) = (Names::start(), Web::start());
    let berth = setup(&names, "'none'\n[profiles.open]\nnetwork = 'bridge'").start();
    let offline = berth.open();
    let answer =
        offline.prompt(&format!("curl -sS http://site.test:{}/; test ! -e /.berth/gateway", web.port)).ok();
    assert!(answer.stdout.contains("profiles.default.network is \"none\""), "{answer}");
    assert!(answer.stderr.contains("refused site.test"), "{answer}");

    let open = berth.open_with(&["--agent", "shell", "--profile", "open"]);
    open.sh(
        "test -e /sys/class/net/eth0 && grep -q nameserver /etc/resolv.conf && grep -q localhost /etc/hosts",
    )
    .ok();
    assert_eq!(open.sh("env | grep -ci proxy").stdout, "0\n");
    assert_eq!((berth.gateways(), web.heads()), (vec![], vec![]));
}

#[test]
fn a_session_has_only_its_own_policy_and_its_own_share() {
    let (names, web) = (Names::start(), Web::start());
    let berth = setup(&names, "['site.test']\n[profiles.shut]\nnetwork = []").start();
    let (allowed, shut) = (berth.open(), berth.open_with(&["--agent", "shell", "--profile", "shut"]));
    let get = |host| format!("GET http://{host}:{}/ HTTP/1.1\r\n\r\n", web.port);
    let fetch = format!("curl -sS http://site.test:{}/", web.port);
    assert_eq!(allowed.sh(&fetch).text(), "hello");
    assert!(shut.sh(&fetch).text().contains("profiles.shut.network"));

    let genuine = format!("{} {}", allowed.id, secret(&allowed));
    for posing in [format!("{} {}", allowed.id, secret(&shut)), format!("{} ", allowed.id)] {
        assert!(ask(&berth, &posing, &get("site.test")).contains("403 Berth does not know this caller"));
    }
    let two = ask(&berth, &genuine, &(get("site.test") + &get("other.test")));
    assert!(two.ends_with("hello") && two.matches("HTTP/1.1").count() == 1, "{two}");
    assert_eq!(web.heads().len(), 2);
    for container in [allowed.container(), berth.gateways().remove(0)] {
        assert!(!docker::inspect(&container).to_string().contains(&secret(&allowed)));
    }
    shut.sh("test ! -e /.berth/policy && test ! -w /.berth/gateway && test ! -w /.berth/pass").ok();

    let greeting = format!("{} {}", shut.id, secret(&shut));
    let hold = |_| {
        let mut held = call(&berth);
        writeln!(held, "{greeting}").unwrap();
        held
    };
    let held: Vec<_> = (0..520).map(hold).collect();
    eventually("the session is at its limit", || ask(&berth, &greeting, &get("site.test")).contains("503"));
    assert_eq!(allowed.sh(&fetch).text(), "hello");
    drop(held);

    berth.cli(&["rm", "--discard", &allowed.id]).ok();
    assert!(ask(&berth, &genuine, &get("site.test")).contains("does not know this caller"));
}

#[test]
fn the_daemons_upstream_proxy_is_used_and_its_password_stays_hidden() {
    let (names, web, upstream) = (Names::start(), Web::start(), Web::start());
    let berth = setup(&names, "['public', 'direct.test']").create();
    let url = format!("http://me:hidden-word@127.0.0.1:{}", upstream.port);
    let variables = [("HTTPS_PROXY", url.as_str()), ("http_proxy", &url), ("NO_PROXY", "direct.test")];
    let _daemon = Process::spawn(berth.command(&["serve"]).envs(variables));
    eventually("the daemon listens", || berth.connect().is_ok());
    let session = berth.open();

    assert_eq!(
        session.sh("curl -sS http://outside.test/a && curl -sSp http://outside.test/b").text(),
        "hellohello"
    );
    let heads = upstream.heads();
    assert!(
        heads[0].starts_with("get http://outside.test:80/a ")
            && heads[1].starts_with("connect outside.test:80 ")
    );
    let authorised: Vec<_> = heads.iter().map(|head| head.contains("proxy-authorization: basic")).collect();
    assert_eq!(authorised, [true, true, false]);

    assert_eq!(session.sh(&format!("curl -sS http://direct.test:{}/", web.port)).text(), "hello");
    assert!(
        session.sh(&format!("curl -sS http://inner.test:{}/", web.port)).text().contains("Berth refused")
    );
    assert_eq!((upstream.heads().len(), web.heads().len()), (3, 1));

    let inspected =
        [session.container(), berth.gateways().remove(0)].map(|id| docker::inspect(&id).to_string());
    assert!(!(inspected.concat() + &session.sh("env; cat /.berth/pass").text()).contains("hidden-word"));
    let mode = std::os::unix::fs::MetadataExt::mode(&fs::metadata(berth.home.join("gateway")).unwrap());
    assert_eq!(mode & 0o077, 0);
}

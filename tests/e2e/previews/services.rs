//! Previews of services, in a real browser.

use std::fs;

use super::*;

/// A headless Chromium on one page. It can resolve nothing but `.localhost`.
struct Browser(Process);

impl Browser {
    fn open(berth: &Berth, url: &str) -> Self {
        let home = berth.dir("browser");
        let mut chromium = Command::new("chromium");
        chromium
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .env("HOME", &home)
            .env("TMPDIR", &home);
        chromium.args([
            "--headless",
            // Its sandbox refuses root, and the page is the test's own.
            "--no-sandbox",
            "--no-first-run",
            "--no-proxy-server",
            "--disable-gpu",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-extensions",
            "--disable-sync",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE *.localhost",
            "--enable-logging=stderr",
        ]);
        Self(Process::spawn(chromium.arg(format!("--user-data-dir={}", home.display())).arg(url)))
    }

    fn loads(&self) -> usize {
        self.0.stderr().matches("\"loaded.\"").count()
    }

    /// Waits until the page hears a count from Redis that is above this one.
    #[track_caller]
    fn await_count_above(&self, earlier: u64) -> u64 {
        eventually_some(&format!("the page hears a count above {earlier}"), || {
            let log = self.0.stderr();
            let count = log.rsplit_once("\"heard visits ")?.1.split_once('.')?.0;
            count.parse().ok().filter(|&count| count > earlier)
        })
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Unlike a kill, this has it end its other processes first.
        self.0.signal(Signal::TERM);
        if std::thread::panicking() {
            eprintln!("--- the browser's log\n{:.4000}", self.0.stderr());
        } else {
            eventually("the browser exits", || !self.0.is_running());
        }
    }
}

/// Imports a new image that has the system's Python and nothing else.
fn python_image(berth: &Berth) -> String {
    let script = r#"
        library=$(/usr/bin/python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')
        tar -ch --exclude='config-*' --exclude=test /usr/bin/python3 "$library" \
            $(ldd /usr/bin/python3 | grep -o '/[^ ]*') | docker import - "$0""#;
    let name = unique("berth-e2e");
    berth.own_image(&name);
    Process::spawn(Command::new("sh").args(["-ec", script, &name])).finish().ok();
    name
}

fn project(python: &str, redis: &str) -> String {
    format!(
        r#"
services:
  cache:
    image: {redis}
    command: redis-server --protected-mode no
    healthcheck: {{test: [CMD, redis-cli, ping], interval: 200ms, retries: 500}}
  web: &web
    image: {python}
    command: /usr/bin/python3 /app/server.py 0.0.0.0 8000 cache
    volumes: ["./app:/app"]
  private:
    <<: *web
    command: /usr/bin/python3 /app/server.py 127.0.0.1 5173 cache
"#
    )
}

#[test]
fn a_page_stays_live_in_a_browser_through_sleep_and_the_daemons_death() {
    let berth = Berth::setup().config("[profiles.default]\nnetwork = \"none\"").start();
    berth.provide_compose();
    let compose = project(&python_image(&berth), &berth.redis_image());
    let repo = berth.repo_with_services(&[("compose.yaml", &compose), ("app/server.py", SERVER)]);
    let session = berth.open_with(&["--agent", "shell", "--repo", &repo.path]);
    let by_name = r#"
        printf 'SET visits 1000\r\nQUIT\r\n' | curl -sS telnet://cache:6379 | tr -d '\r'
        curl -sS --retry 60 --retry-delay 1 --retry-connrefused http://web:8000/host"#;
    assert_eq!(session.prompt(by_name).text(), "+OK\n+OK\nweb:8000");
    let containers = || {
        ["cache", "web", "private"]
            .map(|name| session.await_service(name, if name == "cache" { "healthy" } else { "running" }))
    };
    let before = containers();

    let [web, private] = ["web:8000", "private:5173"].map(|port| berth.text(&["preview", &session.id, port]));
    let browser = Browser::open(&berth, &web);
    browser.await_count_above(1000);

    await_server(&private);
    let mut socket = WebSocket::open(&private);
    let count =
        |socket: &mut WebSocket| socket.ask("visits").unwrap()["visits ".len()..].parse::<u64>().unwrap();
    let (upload, sent) = (berth.dir("files").join("upload"), numbers(1..=500_000));
    fs::write(&upload, &sent).unwrap();
    assert!(fetch(&private, &["--data-binary", &format!("@{}", upload.display())]) == (200, sent));
    for (endpoint, cause) in [("web:1", "nothing listens on port 1"), ("wbe:8000", "no such service")] {
        let opened = berth.cli(&["preview", &session.id, endpoint]);
        assert_eq!(opened.stderr.contains("no service"), endpoint.starts_with("wbe"), "{opened}");
        let (code, page) = fetch(&opened.text(), &[]);
        assert!(code == 502 && page.contains(cause) && page.contains("berth services"), "{page}");
    }

    berth.cli(&["sleep", &session.id]).ok();
    for path in ["/previews", &session.path("/stack")] {
        berth.cli(&["chaos", "kill", path]).ok();
    }
    browser.await_count_above(count(&mut socket));
    assert_eq!(browser.loads(), 1, "its first WebSocket was cut");

    berth.kill();
    berth.serve();
    let mut socket = WebSocket::open(&private);
    browser.await_count_above(count(&mut socket));
    assert!(browser.loads() > 1);
    assert_eq!(berth.text(&["preview", &session.id, "web:8000"]), web);
    assert_eq!((session.state().as_str(), containers()), ("asleep", before.clone()));

    drop(socket);
    eventually("no tunnel is left in the service", || !docker::text(&["top", &before[2]]).contains("tunnel"));
}

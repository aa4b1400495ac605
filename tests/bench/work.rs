//! What is measured.

use std::{fs, os::unix::net::UnixStream, path::Path, time::Duration};

use crate::{
    measure::{Api, Row, docker, drain, medians, millis, percentile, run, timed},
    support::{self, Berth, json, source::sh, string},
};

const BULK_BYTES: u64 = 1 << 30;
const EVENTS: u64 = 1_000_000;
const EVENT_BYTES: u64 = 200;
const FILES: usize = 20_000;

pub struct Bench {
    pub berth: Berth,
    pub image: String,
}

/// A container of plain Docker's, removed when dropped.
struct Plain(String);

impl Drop for Plain {
    fn drop(&mut self) {
        docker(&["rm", "--force", &self.0]).output().ok();
    }
}

impl Bench {
    pub fn cli(&self, arguments: &[&str]) -> String {
        run(self.berth.command(arguments))
    }

    pub fn open(&self, options: &[&str]) -> String {
        self.cli(&[&["new", "--image", &self.image], options].concat())
    }

    /// Times an open and a first command, and then removes the session.
    fn open_and_use(&self, options: &[&str]) -> Duration {
        let (time, session) = timed(|| {
            let session = self.open(options);
            self.cli(&["exec", &session, "--", "true"]);
            session
        });
        self.cli(&["rm", "--discard", &session]);
        time
    }

    fn idle_plain(&self) -> Plain {
        Plain(run(docker(&["run", "--detach", &self.image, "sleep", "3600"])))
    }

    fn run_and_use_plain(&self) -> Duration {
        let (time, _plain) = timed(|| {
            let plain = self.idle_plain();
            run(docker(&["exec", &plain.0, "true"]));
            plain
        });
        time
    }

    pub fn warm_open(&self) -> Vec<Row> {
        let config = format!("[profiles.default]\nimage = '{}'", self.image);
        let pooled =
            Self { berth: Berth::setup().config(&config).pooled().start(), image: self.image.clone() };
        pooled.berth.await_standbys(1);
        let mut warm = || {
            let time = pooled.open_and_use(&[]);
            // Or the refill would slow the baseline down.
            pooled.berth.await_standbys(1);
            time
        };
        let [berth, plain] = medians(15, [&mut warm, &mut || self.run_and_use_plain()]);
        assert_eq!(pooled.berth.pool()["misses"], 0);
        vec![Row::new("Warm open and first command, by CLI", berth, "`docker run -d` + `docker exec`", plain)]
    }

    pub fn cold_open(&self) -> Vec<Row> {
        let mut plain = || self.run_and_use_plain();
        let mut engine = Api::new(UnixStream::connect(support::docker::socket()).unwrap());
        let fastest = json!({
            "Image": self.image, "Cmd": ["sleep", "3600"], "NetworkDisabled": true, "HostConfig": {"NetworkMode": "none"},
        });
        let mut bare = || {
            timed(|| {
                let plain = Plain(string(&engine.post("/containers/create", &fastest)["Id"]));
                engine.post(&format!("/containers/{}/start", plain.0), &json!({}));
                plain
            })
            .0
        };
        let [berth, plain, bare] = medians(15, [&mut || self.open_and_use(&[]), &mut plain, &mut bare]);
        let work = "Cold open and first command, by CLI";
        vec![
            Row::new(work, berth, "`docker run -d` + `docker exec`", plain),
            Row::new(work, berth, "the engine's bare create and start, with no network", bare),
        ]
    }

    pub fn exec(&self) -> Vec<Row> {
        let (session, plain) = (self.open(&[]), self.idle_plain());
        let (mut api, target) =
            (Api::new(self.berth.connect().unwrap()), format!("/v1/actors/sessions/{session}/exec"));
        let [cli, api, plain] = medians(
            51,
            [
                &mut || timed(|| self.cli(&["exec", &session, "--", "true"])).0,
                &mut || timed(|| assert_eq!(api.post(&target, &json!({"argv": ["true"]}))["exit_code"], 0)).0,
                &mut || timed(|| run(docker(&["exec", &plain.0, "true"]))).0,
            ],
        );
        vec![
            Row::new("Exec `true`, by CLI", cli, "`docker exec`", plain),
            Row::new("Exec `true`, by API", api, "`docker exec`", plain),
        ]
    }

    pub fn bulk_output(&self) -> Vec<Row> {
        let (session, plain) = (self.open(&[]), self.idle_plain());
        let script = format!("dd if=/dev/zero bs=1M count={} 2>/dev/null", BULK_BYTES >> 20);
        let time = |command| timed(|| drain(command, BULK_BYTES)).0;
        let [berth, plain] = medians(
            3,
            [&mut || time(self.berth.command(&["exec", &session, "--", "sh", "-c", &script])), &mut || {
                time(docker(&["exec", &plain.0, "sh", "-c", &script]))
            }],
        );
        vec![Row::new("1 GiB of output from exec", berth, "`docker exec`", plain)]
    }

    pub fn terminal_output(&self) -> Vec<Row> {
        let (session, plain) = (self.open(&[]), self.idle_plain());
        let command = ["sh", "-c", "dd if=/dev/zero bs=64k count=2048 2>/dev/null"];
        let time = |command| timed(|| drain(command, 128 << 20)).0;
        let mut berth =
            || time(self.berth.command(&[&["exec", "-t", &session, "--"][..], &command].concat()));
        let [berth, plain] = medians(
            3,
            [&mut berth, &mut || time(docker(&[&["exec", "-t", &plain.0][..], &command].concat()))],
        );
        vec![Row::new("128 MiB of output on a terminal", berth, "`docker exec -t`", plain)]
    }

    pub fn copy(&self) -> Vec<Row> {
        let (session, plain) = (self.open(&[]), self.idle_plain());
        let directory = self.berth.dir("copies");
        sh(&self.berth, &directory, "head -c 256M /dev/urandom >in");
        let [source, copy] = ["in", "out"].map(|name| directory.join(name).display().to_string());
        let (ours, theirs) = (format!("{session}:file"), format!("{}:/file", plain.0));
        let berth = |from: &str, to: &str| timed(|| self.cli(&["cp", from, to])).0;
        let plain = |from: &str, to: &str| timed(|| run(docker(&["cp", from, to]))).0;
        let [berth_in, plain_in, berth_out, plain_out] = medians(
            3,
            [
                &mut || berth(&source, &ours),
                &mut || plain(&source, &theirs),
                &mut || berth(&ours, &copy),
                &mut || plain(&theirs, &copy),
            ],
        );
        vec![
            Row::new("Copy 256 MiB in", berth_in, "`docker cp`", plain_in),
            Row::new("Copy 256 MiB out", berth_out, "`docker cp`", plain_out),
        ]
    }

    pub fn events(&self) -> Vec<Row> {
        let script = format!("yes {} | head -n {EVENTS}", "x".repeat(EVENT_BYTES as usize - 1));
        let mut berth = || {
            let session = self.open(&["--agent", "shell"]);
            let time =
                timed(|| drain(self.berth.command(&["prompt", &session, &script]), EVENTS * EVENT_BYTES)).0;
            self.cli(&["rm", "--discard", &session]);
            time
        };
        let mut plain = || {
            // Docker's follower loses lines when the log rotates or the container exits.
            let (script, log) = (format!("{script}; sleep 3600"), "--log-opt=max-size=1g");
            let plain = Plain(run(docker(&[
                "run",
                "--detach",
                "--log-driver=json-file",
                log,
                &self.image,
                "sh",
                "-c",
                &script,
            ])));
            timed(|| drain(docker(&["logs", "--follow", &plain.0]), EVENTS * EVENT_BYTES)).0
        };
        let [berth, plain] = medians(3, [&mut berth, &mut plain]);
        vec![Row::new(
            "A million 200-byte lines from a turn, stored and followed",
            berth,
            "`docker logs -f`",
            plain,
        )]
    }

    pub fn open_repository(&self) -> Vec<Row> {
        let (source, clones) = (self.berth.dir("source"), self.berth.dir("clones"));
        self.make_repository(&source);
        let (source, mut count) = (source.to_str().unwrap(), 0);
        let mut plain = || {
            count += 1;
            let clone = clones.join(count.to_string());
            let cloning =
                timed(|| sh(&self.berth, &clones, &format!("git clone --local ../source {count}"))).0;
            fs::remove_dir_all(clone).unwrap();
            cloning + self.open_and_use(&[])
        };
        let [berth, plain] = medians(7, [&mut || self.open_and_use(&["--repo", source]), &mut plain]);
        vec![Row::new(
            "Open a 20,000-file repository from the cache",
            berth,
            "`git clone --local` + a cold open",
            plain,
        )]
    }

    fn make_repository(&self, path: &Path) {
        let mut random = fastrand::Rng::with_seed(1);
        for file in 0..FILES {
            let directory = path.join(format!("{}/{}", file / 1000, file / 20));
            let text: String =
                (0..random.usize(5..200)).map(|_| format!("let value = {};\n", random.u32(..))).collect();
            fs::create_dir_all(&directory)
                .and_then(|()| fs::write(directory.join(format!("{file}.rs")), text))
                .unwrap();
        }
        sh(&self.berth, path, "git init -q; git add .; git -c gc.auto=0 commit -qm Start; git gc -q");
    }

    /// Each actor is killed once, because a second kill soon after would rightly meet a backoff.
    pub fn actor_recovery(&self) -> Vec<Row> {
        let mut api = Api::new(self.berth.connect().unwrap());
        let sessions: Vec<_> = (0..25).map(|_| self.open(&[])).collect();
        let paths = sessions.iter().flat_map(|id| {
            ["/lease", "/container", "/stream", ""].map(|child| format!("/sessions/{id}{child}"))
        });
        let mut recover = |path: String| {
            api.post("/v1/actors/chaos", &json!({"path": path, "fault": "kill"}));
            while api.post(&format!("/v1/actors{path}/status"), &json!({}))["restarts"] == 0 {}
        };
        let mut times: Vec<_> = paths.map(|path| timed(|| recover(path)).0).collect();
        vec![Row::alone(
            "Kill an actor, until it answers again (99th percentile)",
            millis(percentile(&mut times, 99)),
        )]
    }
}

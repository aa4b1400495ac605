//! What many sessions cost.

use std::{fs, thread, time::Duration};

use crate::{
    measure::{Api, Row, docker, medians, run, timed},
    support::{self, Berth, json, memory_of},
    work::Bench,
};

const SESSIONS: usize = 200;
/// Three of the enforcer's samples, and one comparison with Docker.
const IDLE: Duration = Duration::from_secs(30);

fn mebibytes(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

fn cpu_time(pid: &str) -> Duration {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let ticks = stat.rsplit(')').next().unwrap().split_whitespace().skip(11).take(2);
    Duration::from_secs(ticks.map(|ticks| ticks.parse::<u64>().unwrap()).sum())
        / rustix::param::clock_ticks_per_second() as u32
}

impl Bench {
    pub fn crowd(&self) -> Vec<Row> {
        let own = Self { berth: Berth::start(), image: self.image.clone() };
        let sessions: Vec<_> = (0..SESSIONS).map(|_| own.open(&[])).collect();
        let (berth, first) = (&own.berth, own.berth.session(&sessions[0]));
        let daemon = berth.daemon_pid().unwrap().to_string();
        let before = cpu_time(&daemon);
        thread::sleep(IDLE);
        let load = (cpu_time(&daemon) - before).div_duration_f64(IDLE);
        let worker = memory_of("RssAnon", &support::docker::worker_pid(&first.container()));
        let mut rows = vec![
            Row::alone("An idle worker's private memory", mebibytes(worker)),
            Row::alone(
                "The daemon's resident memory, with 200 live sessions",
                mebibytes(memory_of("VmRSS", &daemon)),
            ),
            Row::alone("Its CPU while they are idle", format!("{:.2}% of a core", load * 100.0)),
        ];

        let mut restart = || {
            berth.kill();
            let streaming_again = || {
                berth.serve();
                let mut api = Api::new(berth.connect().unwrap());
                for id in &sessions {
                    let status = format!("/v1/actors/sessions/{id}/stream/status");
                    while api.post(&status, &json!({}))["detail"]["link"] != "open" {
                        thread::sleep(Duration::from_millis(1));
                    }
                }
            };
            timed(streaming_again).0
        };
        let filter = format!("label=berth.install={}", first.install());
        let [berth, plain] =
            medians(3, [&mut restart, &mut || timed(|| run(docker(&["ps", "--filter", &filter]))).0]);
        rows.push(Row::new(
            "Restart, until 200 sessions stream again",
            berth,
            "one `docker ps` of them",
            plain,
        ));
        rows
    }
}

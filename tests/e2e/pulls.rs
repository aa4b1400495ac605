//! Pulling from a real registry on loopback.

use std::{fs, process::Command};

use crate::support::*;

struct Registry {
    address: String,
    _process: Process,
}

impl Registry {
    fn start(berth: &Berth) -> Self {
        let directory = berth.dir("registry");
        let config = json!({
            "version": "0.1",
            "log": {"level": "info", "formatter": "json"},
            "storage": {"filesystem": {"rootdirectory": directory}},
            "http": {"addr": "127.0.0.1:0"},
        });
        fs::write(directory.join("config.yml"), config.to_string()).unwrap();
        let mut command = Command::new(programs::registry());
        let process = Process::spawn(command.env_clear().arg("serve").arg(directory.join("config.yml")));
        let address = eventually_some("the registry listens", || {
            Some(process.stderr().split_once("listening on ")?.1.split_once('"')?.0.to_owned())
        });
        Self { address, _process: process }
    }

    /// Names an image that the registry has and the engine lacks.
    fn publish(&self, berth: &Berth) -> String {
        let image = format!("{}/{}:v1", self.address, unique("berth-e2e"));
        berth.import_busybox(&image);
        docker::text(&["push", &image]);
        docker::text(&["rmi", &image]);
        image
    }
}

#[test]
fn an_absent_image_is_pulled_once_with_progress_on_stderr() {
    let berth = Berth::start();
    let registry = Registry::start(&berth);
    let image = registry.publish(&berth);
    let run = || berth.cli(&["run", "--agent", "shell", "--image", &image, "readlink /bin/sh"]).ok();

    let first = run();
    assert_eq!(first.stdout, "busybox\n");
    assert!(first.stderr.contains(&format!("Pulling {image}: 100%")), "{first}");

    drop(registry);
    let second = run();
    assert!(second.stdout == first.stdout && !second.stderr.contains("Pulling"), "{second}");
}

#[test]
fn an_unknown_image_is_named_and_leaves_nothing() {
    let berth = Berth::start();
    let registry = Registry::start(&berth);
    let image = format!("{}/no-such-image:v1", registry.address);

    let mut run = berth.cli(&["run", "--agent", "shell", "--image", &image, "true"]);
    // That the pull has begun is progress, not part of the refusal.
    run.stderr = run.stderr.replace(&format!("berth: Pulling {image}\n"), "");
    run.refuses(125, &[&image, "check its name"]);
    berth.cli(&["new", "--image", "no spaces"]).refuses(1, &["no spaces", "not an image name"]);
    berth.assert_empty();
}

//! A container with systemd as its PID 1, into which the package is installed.
//!
//! Its daemon uses the host's engine, so session containers are its siblings. Alice and Bob are its users.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use crate::support::{BINARY, Berth, Finished, Process, Value, docker, eventually, unique};

pub struct Machine {
    /// Runs the installed CLI in the machine, as root unless `log_in` has named someone else.
    pub berth: Berth,
    /// At the same path in the machine and on the host.
    pub shared: PathBuf,
    container: String,
}

impl Machine {
    pub fn with_package() -> Self {
        let machine = Self::boot(docker::socket());
        machine.install();
        machine
    }

    pub fn boot(docker_socket: &Path) -> Self {
        let berth = Berth::setup().no_config().home_name("machine/state").create();
        let shared = berth.dir("machine");
        fs::set_permissions(&shared, Permissions::from_mode(0o755)).unwrap();
        let image = import_links_into_usr(&berth);
        let flags = format!(
            "--tty --cap-add=SYS_ADMIN --security-opt=apparmor=unconfined --cgroupns=private \
             --tmpfs=/run:exec,mode=755 --tmpfs=/tmp --env=container=docker --env=PATH=/usr/sbin:/usr/bin \
             --volume=/usr:/usr:ro --volume=/etc/alternatives:/etc/alternatives:ro \
             --volume=/etc/ld.so.cache:/etc/ld.so.cache:ro {image}"
        );
        let path = shared.to_str().unwrap();
        let shared_volume = format!("--volume={path}:{path}");
        let socket_volume = format!("--volume={}:/run/docker.sock", docker_socket.display());
        let group = docker_socket.metadata().unwrap().gid().to_string();
        let mut arguments = vec![shared_volume.as_str(), &socket_volume];
        arguments.extend(flags.split(' '));
        arguments.extend(["sh", "-c", include_str!("boot.sh"), "boot", path, &group]);
        let container = berth.create_container(&arguments);

        let mut machine = Self { berth, shared, container };
        machine.log_in("root");
        docker::text(&["start", &machine.container]);
        eventually("systemd has booted", || {
            let logs = || docker::cli(&["logs", &machine.container]);
            assert!(docker::is_running(&machine.container), "the machine died: {}", logs());
            machine.try_sh("systemctl is-active multi-user.target").code == 0
        });
        machine
    }

    /// Builds a package of the binary under test and installs it, which upgrades any earlier one.
    pub fn install(&self) {
        let mut build = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/build-deb"));
        build.arg(BINARY).arg(&self.shared).env("DPKG_DEB_COMPRESSOR_TYPE", "none");
        let package = Process::spawn(&mut build).finish().text();
        self.sh(&format!("dpkg --install '{package}'"));
    }

    /// Makes `berth` run the CLI as this user, with the groups that the user has by then.
    pub fn log_in(&mut self, user: &str) {
        self.berth.binary = self.berth.dir("logins").join(user);
        let script = format!("#!/bin/sh\nexec docker exec -i -u {user} {} berth \"$@\"\n", self.container);
        // A file that this process had open for writing could be busy in a child of another test.
        let mut write = Command::new("install");
        Process::spawn_with_input(write.arg("/dev/stdin").arg(&self.berth.binary), script.into())
            .finish()
            .ok();
    }

    pub fn spawn_as(&self, user: &str, script: &str) -> Process {
        Process::spawn(Command::new("docker").args([
            "exec",
            "-u",
            user,
            &self.container,
            "sh",
            "-ec",
            script,
        ]))
    }

    #[track_caller]
    pub fn sh_as(&self, user: &str, script: &str) -> String {
        self.spawn_as(user, script).finish().text()
    }

    #[track_caller]
    pub fn try_sh(&self, script: &str) -> Finished {
        self.spawn_as("root", script).finish()
    }

    /// The stdout of a script that root runs, which must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).text()
    }

    /// A property of `berth.service`.
    #[track_caller]
    pub fn service(&self, property: &str) -> String {
        self.sh(&format!("systemctl show --value --property={property} berth.service"))
    }

    #[track_caller]
    pub fn await_service(&self, property: &str, value: &str) {
        eventually(&format!("the service's {property} is {value}"), || self.service(property) == value);
    }

    /// The service's entries that also pass these arguments of `journalctl`.
    #[track_caller]
    pub fn journal(&self, matches: &str) -> Vec<Value> {
        let script = format!("journalctl --sync; journalctl -o json _SYSTEMD_UNIT=berth.service {matches}");
        self.try_sh(&script).ok().json_lines()
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("--- the journal\n{}", self.try_sh("journalctl -n 80 -o cat").stdout);
        }
        self.try_sh("systemctl stop berth.socket berth.service || :; systemctl stop bob.service");
        let mut made = [self.berth.containers(), self.berth.gateways()].concat();
        self.berth.home = self.shared.join("bob/.local/state/berth");
        made.extend([self.berth.containers(), self.berth.gateways()].concat());
        for container in made {
            docker::cli(&["rm", "--force", &container]);
        }
        // The files belong to the machine's users, so the test's own user may be unable to remove them.
        self.try_sh(&format!("find '{}' -mindepth 1 -delete", self.shared.display()));
    }
}

fn import_links_into_usr(berth: &Berth) -> String {
    let (root, name) = (berth.dir("image"), unique("berth-e2e-machine"));
    for link in ["bin", "sbin", "lib", "lib64"] {
        symlink(format!("usr/{link}"), root.join(link)).unwrap();
    }
    let mut archive = tar::Builder::new(Vec::new());
    archive.follow_symlinks(false);
    archive.append_dir_all(".", root).unwrap();
    berth.own_image(&name);
    let archive = archive.into_inner().unwrap();
    Process::spawn_with_input(Command::new("docker").args(["import", "-", &name]), archive).finish().ok();
    name
}

//! Checks the host and the config, as this process sees them. It changes nothing.

use std::{fs, io, path::Path, process::Stdio, time::Duration};

use berth_actors::{
    disk,
    model::{Finding, Health},
    ports::{SecretSource, Space},
    settings::{Agent, HOST_IMAGE, Profile, Settings},
    size::Size,
};
use rustix::fs::{Access, CWD, Mode, OFlags, ResolveFlags, access, openat2, statvfs};
use tokio::process::Command;

use crate::{
    config::{self, HostSecrets},
    docker::doctor::{Examiner, find_compose, find_program},
    layout::StateDir,
    places::Places,
    wire::one_line,
};

const GIT_WITHIN: Duration = Duration::from_secs(10);

pub async fn examine(places: &Places) -> Vec<Finding> {
    let settings = config::load(&places.config).and_then(|settings| config::default_warm().map(|_| settings));
    let absent = if places.config.exists() { "" } else { " does not exist, so the defaults apply" };
    let loaded = settings.as_ref().map(|_| format!("{}{absent}", places.config.display()));
    let mut findings = vec![Health::Error.unless_ok("config", loaded)];

    let ((of_docker, docker), compose, git) = tokio::join!(Examiner::connect(), find_compose(), git());
    findings.extend(of_docker);
    findings.push(Health::Warning.unless_ok("compose", compose));
    findings.push(Health::Warning.unless_ok("git", git));
    findings.push(Health::Error.unless_ok("kernel", kernel()));
    let min_free_disk = settings.as_ref().ok().and_then(|settings| settings.min_free_disk);
    findings.push(Health::Error.unless_ok("disk", state(&places.state, min_free_disk)));

    let Ok(settings) = settings else { return findings };
    let mut profiles = Vec::new();
    for (name, settings) in &settings.profiles {
        profiles.push((format!("profile {name}"), profile(settings, docker.as_ref()).await));
    }
    let none_starts = profiles.iter().all(|(_, result)| result.is_err());
    let status = if none_starts { Health::Error } else { Health::Warning };
    findings.extend(profiles.into_iter().map(|(check, result)| status.unless_ok(check, result)));

    for (name, profile) in settings.profiles.iter().filter(|(_, profile)| profile.env_file.is_some()) {
        let unreadable = HostSecrets.read(profile, &[]).await.err();
        findings.extend(unreadable.map(|error| Health::Error.of(format_args!("profile {name}"), error)));
    }
    let state = StateDir::new(places.state.clone());
    for (name, found) in settings.agents.iter().filter(|(_, agent)| !agent.command.is_empty()) {
        findings
            .push(Health::Warning.unless_ok(format!("agent {name}"), agent(found, &settings, &state).await));
    }
    findings
}

async fn git() -> Result<String, &'static str> {
    let mut command = Command::new("git");
    command.arg("--version").current_dir("/").stdin(Stdio::null()).kill_on_drop(true);
    match tokio::time::timeout(GIT_WITHIN, command.output()).await {
        Ok(Ok(output)) if output.status.success() => {
            Ok(one_line(&String::from_utf8_lossy(&output.stdout).replace("git version ", "")))
        }
        _ => Err(
            "git does not run, and clones, commits and diffs need it; install it, as with `sudo apt install git`",
        ),
    }
}

fn kernel() -> Result<String, String> {
    match openat2(CWD, "/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
        Ok(_) => Ok(format!(
            "Linux {}",
            fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default().trim()
        )),
        Err(error) => Err(format!(
            "openat2 fails: {error}; use Linux 5.6 or later, and let any sandbox allow that call"
        )),
    }
}

fn state(path: &Path, min_free_disk: Option<u64>) -> Result<String, String> {
    let unusable = |error: io::Error| {
        format!(
            "can't use {path:?} for Berth's state: {error}; fix that, or set BERTH_HOME to another directory"
        )
    };
    // A daemon makes what is missing.
    let nearest = path.ancestors().find(|place| place.symlink_metadata().is_ok()).unwrap_or(path);
    // With the dot, anything but a directory is an error.
    let disk = access(nearest.join("."), Access::WRITE_OK).and_then(|()| statvfs(nearest));
    let disk = disk.map_err(|errno| unusable(errno.into()))?;
    let space = Space { free: disk.f_bavail * disk.f_frsize, size: disk.f_blocks * disk.f_frsize };
    disk::check_room(min_free_disk, space).map_err(|error| error.message)?;
    Ok(format!("{} free for {}", Size(space.free), path.display()))
}

/// Fails if no container of this profile could be made.
async fn profile(profile: &Profile, docker: Option<&Examiner>) -> Result<String, String> {
    let mut mounts = profile.mounts.iter().chain(&profile.credentials);
    // Docker may be able to look where this process can't.
    if let Some(path) = mounts.find(|path| path.try_exists().is_ok_and(|exists| !exists)) {
        return Err(format!("{path:?} does not exist; create it, or take it out of the profile"));
    }
    let image = &profile.image;
    let is_there = match docker.filter(|_| image != HOST_IMAGE) {
        Some(docker) => docker.has_image(image).await.map_err(|error| error.message)?,
        None => true,
    };
    Ok(format!("image {image}{}", if is_there { "" } else { ", which its first session will pull" }))
}

/// It says which variable holds a key, and never what the key is.
async fn agent(agent: &Agent, settings: &Settings, state: &StateDir) -> Result<String, String> {
    let (program, mut problems) = (&agent.command[0], Vec::new());
    let on_host = find_program(state, program);
    if on_host.is_none() && settings.profiles.values().any(|profile| profile.image == HOST_IMAGE) {
        problems.push(format!(
            "{program:?} is not on the daemon's PATH; install it, set the agent's `command`, or use an image that has it"
        ));
    }
    let (mut key, mut keyless) = (None, Vec::new());
    for (name, profile) in settings.profiles.iter().filter(|_| !agent.secrets.is_empty()) {
        let secrets = HostSecrets.read(profile, &agent.secrets).await.unwrap_or_default();
        let found = agent.secrets.iter().find(|name| secrets.contains_key(*name));
        key = key.or(found);
        keyless.extend(found.is_none().then_some(name.as_str()));
    }
    if !keyless.is_empty() {
        problems.push(format!(
            "it has no key in profile {}; set {} in the profile's env_file or the daemon's environment",
            keyless.join(", "),
            agent.secrets.join(" or ")
        ));
    }
    if !problems.is_empty() {
        return Err(problems.join("; also, "));
    }
    let place =
        on_host.map_or_else(|| format!("{program} from the image"), |path| path.display().to_string());
    Ok(place + &key.map(|name| format!(", with a key in {name}")).unwrap_or_default())
}

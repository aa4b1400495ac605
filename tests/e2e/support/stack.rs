//! Docker Compose, an image to run with it, and a session's services.

use std::{
    fs,
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::PathBuf,
    process::Command,
};

use sha2::{Digest, Sha256};

use super::{
    Berth, Process, Session, Value, docker, eventually_some, programs, source::Source, string, unique,
};

/// The current Compose: Docker's plugin if this machine has it, or else conda-forge's build.
pub fn compose() -> PathBuf {
    let script = r#"
        plugin=$(docker info --format '{{range .ClientInfo.Plugins}}{{if eq .Name "compose"}}{{.Path}}{{end}}{{end}}')
        if [ -n "$plugin" ]; then
            mkdir -p "$1/bin" && ln -s "$plugin" "$1/bin/$0"
        else
            micromamba create --yes --quiet --prefix "$1" --channel conda-forge "$0"
        fi"#;
    programs::install_once("docker-compose", script).join("bin/docker-compose")
}

/// Debian's Redis and the host's curl with their libraries, and busybox.
fn redis_root() -> PathBuf {
    let [redis, jemalloc, lzf, atomic] =
        ["redis-tools", "libjemalloc2", "liblzf1", "libatomic1"].map(programs::debian_package);
    let script = format!(
        r#"mkdir -p "$1/bin" "$1/etc" "$1/data" "$1/tmp"; cd "$1"; chmod 1777 tmp
        cp {busybox:?} bin/busybox
        for applet in $(bin/busybox --list | grep -vx busybox); do ln -s busybox "bin/$applet"; done
        cp {redis:?}/usr/bin/redis-cli "$(command -v curl)" bin
        cp {redis:?}/usr/bin/redis-check-rdb bin/redis-server
        unpacked=$(find {jemalloc:?} {lzf:?} {atomic:?} -name '*.so.*' -printf '%h:')
        LD_LIBRARY_PATH=$unpacked ldd bin/redis-cli bin/redis-server bin/curl | while read -r name arrow path _; do
            case $arrow:$name in
            '=>':*) install -D "$path" "lib/$name" ;;
            ?*:/*) install -D "$name" ".$name" ;;
            esac
        done
        printf 'hosts: files dns\n' >etc/nsswitch.conf
        printf 'root:x:0:0::/:/bin/sh\n' >etc/passwd"#,
        busybox = programs::busybox(),
    );
    programs::install_once("redis-root", &script)
}

impl Berth {
    /// Where `docker-compose` is for this installation's daemons.
    pub fn compose_path(&self) -> PathBuf {
        self.dir("bin").join("docker-compose")
    }

    /// Gives its daemons the current Compose and no other, and has its stacks removed with it.
    pub fn provide_compose(&self) {
        symlink(compose(), self.compose_path()).unwrap();
        symlink("/bin/false", self.dir("bin").join("docker")).unwrap();
    }

    /// Imports a new image with `redis-server`, `redis-cli`, `curl` and busybox, which has `httpd`.
    pub fn redis_image(&self) -> String {
        let name = unique("berth-e2e");
        self.own_image(&name);
        let script = r#"tar -C "$0" --owner=0 --group=0 -c . | docker import - "$1""#;
        Process::spawn(Command::new("sh").args(["-c", script]).arg(redis_root()).arg(&name)).finish().ok();
        name
    }

    /// A repository with these files, and a `berth.toml` that names `compose.yaml`.
    pub fn repo_with_services(&self, files: &[(&str, &str)]) -> Source<'_> {
        let source = Source::empty(self, &unique("app"));
        for (name, text) in [("berth.toml", "compose = 'compose.yaml'\n")].iter().chain(files) {
            let path = PathBuf::from(&source.path).join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        source.sh("git add .; git commit -qm services");
        source
    }

    /// The ids of this installation's containers, networks or volumes that have this label too.
    pub fn labelled(&self, kind: &str, label: &str) -> Vec<String> {
        let Ok(seed) = fs::read(self.home.join("seed")) else { return Vec::new() };
        let digest =
            Sha256::new().chain_update(seed).chain_update(self.home.as_os_str().as_bytes()).finalize();
        let install: String = digest[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        let filters = [format!("--filter=label=berth.install={install}"), format!("--filter=label={label}")];
        let all = if kind == "container" { "-aq" } else { "-q" };
        let listed = docker::cli(&[kind, "ls", all, &filters[0], &filters[1]]).stdout;
        listed.lines().map(Into::into).collect()
    }

    pub(super) fn remove_stacks(&self) {
        for kind in ["container", "network", "volume", "image"] {
            let doomed = self.labelled(kind, "berth.stack");
            let options: &[&str] = if kind == "container" { &["--force", "--volumes"] } else { &[] };
            Command::new("docker").args([kind, "rm"]).args(options).args(doomed).output().ok();
        }
    }
}

impl Session<'_> {
    /// `berth services`.
    #[track_caller]
    pub fn services(&self) -> Value {
        self.berth.json(&["services", &self.id])
    }

    /// The container of a service, once nothing is being changed and it is in this state.
    #[track_caller]
    pub fn await_service(&self, name: &str, state: &str) -> String {
        eventually_some(&format!("{name} is {state}"), || {
            let stack = Some(self.services()).filter(|stack| stack["changing"] == false)?;
            let mut services = stack["services"].as_array()?.iter();
            services.find(|it| it["name"] == name && it["state"] == state).map(|it| string(&it["container"]))
        })
    }

    /// Waits for a notice that holds this text.
    #[track_caller]
    pub fn await_notice(&self, text: &str) {
        self.await_transcript(&format!("a notice says {text:?}"), |so_far| {
            so_far.of_type("notice").iter().any(|notice| string(&notice["text"]).contains(text))
        });
    }
}

use rustix::fs::{CWD, FileType, Mode, mknodat};

use super::*;

/// Keys of the service `web`, the key that the refusal names, and some of its reason.
pub const CASES: &[(&str, &str, &str)] = &[
    ("privileged: true", "web.privileged", "privilege"),
    ("privileged: ${UNSET:-true}", "web.privileged", "privilege"),
    ("<<: {privileged: true}", "web.privileged", "privilege"),
    ("extends: b\n^  b: {profiles: [off], pid: host}", "b.pid", "namespace"),
    ("runtime: other", "web.runtime", "privilege"),
    ("cgroup_parent: /", "web.cgroup_parent", "privilege"),
    ("network_mode: host", "web.network_mode", "namespace"),
    ("network_mode: container:other", "web.network_mode", "namespace"),
    ("ipc: host", "web.ipc", "namespace"),
    ("uts: host", "web.uts", "namespace"),
    ("cgroup: host", "web.cgroup", "namespace"),
    ("userns_mode: host", "web.userns_mode", "namespace"),
    ("devices: [/dev/fuse]", "web.devices", "devices"),
    ("gpus: all", "web.gpus", "devices"),
    ("deploy: {resources: {reservations: {devices: [{count: 1}]}}}", "reservations.devices", "devices"),
    ("cap_add: [CHOWN, SYS_ADMIN]", "web.cap_add[1]", "no capability"),
    ("cap_add: [ALL]", "web.cap_add[0]", "no capability"),
    ("security_opt: [seccomp:unconfined]", "web.security_opt[0]", "privilege"),
    ("sysctls: {kernel.shmmax: 1}", "web.sysctls.kernel.shmmax", "no such key"),
    ("sysctls: [net.ipv6.conf.all.disable_ipv6=0]", "web.sysctls[0]", "lead to the host"),
    ("post_start: [{command: id, privileged: true}]", "web.post_start", "hooks"),
    ("use_api_socket: true", "web.use_api_socket", "socket"),
    ("volumes_from: [container:other]", "web.volumes_from", "outside the session"),
    ("provider: {type: sh}", "web.provider", "on the host"),
    ("labels: {berth.session: other}", "web.labels.berth.session", "Berth"),
    ("labels: [com.docker.compose.project=other]", "web.labels[0]", "Berth"),
    ("volumes: [/var/run/docker.sock:/s]", "web.volumes[0]", "Docker's socket"),
    ("volumes: [/etc:/a:ro]", "web.volumes[0]", "outside the workspace"),
    ("volumes: [/workspace/..:/a]", "web.volumes[0]", "outside the workspace"),
    ("volumes: [./src/../../outside:/a]", "web.volumes[0]", "outside the workspace"),
    ("volumes: [~/.ssh:/a]", "web.volumes[0]", "outside the workspace"),
    ("volumes: ['${HOME}/.ssh:/a']", "web.volumes[0]", "outside the workspace"),
    ("volumes: [./out:/a]", "web.volumes[0]", "symbolic link"),
    ("volumes: [./out/new:/a]", "web.volumes[0]", "symbolic link"),
    ("volumes: [{type: bind, source: /, target: /a}]", "web.volumes[0].source", "outside the workspace"),
    ("volumes: [{type: image, source: a, target: /a}]", "web.volumes[0].type", "one of"),
    ("volumes: [./src:/a:rshared]", "web.volumes[0]", "propagate"),
    (
        "volumes: [{type: bind, source: ., target: /a, bind: {propagation: shared}}]",
        "bind.propagation",
        "propagate",
    ),
    ("volumes: [./src:/.berth/berth]", "web.volumes[0]", "/.berth"),
    ("volumes: [./src:/a/../proc]", "web.volumes[0]", "full path"),
    ("volumes: [others:/a]", "web.volumes[0]", "top-level"),
    ("tmpfs: ['/a:rbind']", "web.tmpfs[0]", "not allowed"),
    ("^volumes: {a: {external: true}}", "volumes.a.external", "others use"),
    ("^volumes: {a: {name: others, external: true}}", "volumes.a.external", "others use"),
    ("^volumes: {a: {driver_opts: {o: bind, device: /}}}", "volumes.a.driver_opts", "any path"),
    ("^volumes: {a: {driver: nfs}}", "volumes.a.driver", "any path"),
    ("^volumes: {../a: }", "volumes.../a", "name"),
    ("^networks: {a: {external: true}}", "networks.a.external", "others use"),
    ("^networks: {a: {driver: macvlan}}", "networks.a.driver", "network"),
    ("networks: {a: {ipv4_address: 192.0.2.1}}", "a.ipv4_address", "by name"),
    ("env_file: ../outside/a.env", "web.env_file", "outside the workspace"),
    ("env_file: [linked.env]", "web.env_file[0]", "leaves the workspace"),
    ("env_file: [{path: out/a.env, required: false}]", "web.env_file[0].path", "leaves the workspace"),
    ("env_file: absent.env", "web.env_file", "does not exist"),
    ("extends: {file: ../outside/a.yaml, service: base}", "web.extends.file", "outside the workspace"),
    ("extends: {file: out/a.yaml, service: base}", "web.extends.file", "leaves the workspace"),
    ("extends: web", "web.extends", "circle"),
    ("^include: [../outside/a.yaml]", "include[0]", "outside the workspace"),
    ("^include: [out/a.yaml]", "include[0]", "leaves the workspace"),
    ("^include: [{path: compose.yaml, project_directory: ..}]", "include[0].project_directory", "outside"),
    ("^include: [{path: compose.yaml, env_file: linked.env}]", "include[0].env_file", "leaves the workspace"),
    ("^secrets: {a: {file: ../outside/a.env}}", "secrets.a.file", "outside the workspace"),
    ("^configs: {a: {file: linked.env}}", "configs.a.file", "symbolic link"),
    ("^secrets: {a: {environment: PATH}}", "secrets.a", ".env"),
    ("build: ..", "web.build", "outside the workspace"),
    ("build: out", "web.build", "symbolic link"),
    ("build: https://a.invalid/a.git", "web.build", "in the workspace"),
    ("build: {dockerfile: ../outside/Dockerfile}", "build.dockerfile", "outside the workspace"),
    ("build: {dockerfile: out/Dockerfile}", "build.dockerfile", "leaves the workspace"),
    ("build: {network: host}", "build.network", "privilege"),
    ("build: {entitlements: [security.insecure]}", "build.entitlements", "privilege"),
    ("build: {ssh: [default]}", "build.ssh", "own context"),
    ("build: {additional_contexts: {a: /}}", "build.additional_contexts", "own context"),
    ("build: {args: [BUILDKIT_CACHE_MOUNT_NS=other]}", "build.args", "builder"),
    ("^  b: {image: berth.invalid/other:web}", "b.image", "own sessions"),
    ("^  b: {image: 'sha256:ab'}", "b.image", "image's name"),
    ("^  b: {command: a}", "services.b", "\"image\""),
    ("enviroment: {}", "web.enviroment", "did you mean \"environment\"?"),
    ("healthcheck: {intervall: 1s}", "healthcheck.intervall", "did you mean \"interval\"?"),
    ("^volume: {}", "volume", "did you mean \"volumes\"?"),
    ("depends_on: [wbe]", "web.depends_on[0]", "did you mean \"web\"?"),
    ("depends_on: [web]", "services.web", "circle"),
    ("ports: [http]", "web.ports[0]", "not a port"),
    ("mem_limit: 512", "web.mem_limit", "unit"),
    ("command: ${A:?say which}", "web.command", "say which"),
    ("command: ${A", "web.command", "malformed"),
];

#[test]
fn a_refusal_names_the_file_the_key_and_the_reason() {
    let project = Project::new();
    for (keys, key, reason) in CASES {
        let message = project.check(web(keys)).expect_err(keys).message;
        let said = message.strip_prefix("compose.yaml: ").and_then(|rest| rest.split_once(": "));
        assert!(
            said.is_some_and(|said| said.0.ends_with(key) && said.1.contains(reason)),
            "{keys}\n{message}"
        );
    }
}

#[test]
fn the_file_and_its_dot_env_must_be_plain_files_in_the_workspace() {
    let project = Project::new();
    mknodat(CWD, project.workspace.join("pipe"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    for file in ["../outside/a.yaml", "out/a.yaml", "pipe", "src", "absent.yaml"] {
        let error = check(&project.workspace, Path::new(file), &project.allowed).unwrap_err();
        assert!(error.message.starts_with(&format!("{file}: ")), "{error}");
    }
    project.write(".env", "A=1\nB='open");
    assert!(project.refusal(web("")).starts_with(".env: line 2: "));
    fs::remove_file(project.workspace.join(".env")).unwrap();
    project.link(".env", "../outside/a.env");
    assert!(project.refusal(web("")).starts_with(".env: can't read it"));
}

#[test]
fn bad_yaml_is_refused_with_its_line() {
    let project = Project::new();
    for keys in ["image: again", "user: a: b", "ports: !reset []"] {
        let message = project.refusal(web(keys));
        assert!(message.starts_with("compose.yaml: ") && message.contains("line 4"), "{message}");
    }
    assert!(project.refusal("").contains("no service"));
    assert!(project.refusal(b"a: \xff").contains("UTF-8"));
}

#[test]
fn a_small_file_cannot_grow_without_bound() {
    let project = Project::new();
    let doubling = |line: fn(usize, usize) -> String| (1..40).map(|n| line(n, n - 1)).collect::<String>();
    let long = "a".repeat(100_000);
    let aliases = doubling(|n, before| format!("x-{n}: &a{n} [*a{before}, *a{before}]\n"));
    for file in [
        format!("x-0: &a0 a\n{aliases}{}", web("")),
        format!("x-a: &a {long}\nx-b: [{}]\n{}", "*a,".repeat(5000), web("")),
        format!("x-a: {}{}\n{}", "[".repeat(200), "]".repeat(200), web("")),
        web(&format!("command: {}{}", "${A:-".repeat(10_000), "}".repeat(10_000))),
        web(&format!("env_file: [{}]", "shop.env,".repeat(2000))),
        web(&format!("#{}", long.repeat(3))),
        web(&(0..50).map(|n| format!("^  s{n}: {{image: a}}\n")).collect::<String>()),
    ] {
        project.refusal(file);
    }
    project.write(
        ".env",
        format!("A0={long}\n{}", doubling(|n, before| format!("A{n}=${{A{before}}}$A{before}\n"))),
    );
    assert!(project.refusal(web("")).contains("too much text"));
}

use super::*;

#[test]
fn an_ordinary_project_works_however_it_was_saved() {
    let project = Project::new();
    let checked = project.check(SHOP).unwrap();
    assert_eq!(Vec::from_iter(checked.services.keys()), ["cache", "db", "web", "worker"]);
    assert_eq!(Vec::from_iter(&checked.volumes), ["data"]);
    assert_eq!(checked.files, [".env", "compose.yaml", "missing.env", "shop.env"].map(PathBuf::from).into());
    assert_eq!(Vec::from_iter(&checked.services["web"].aliases), ["shop-web"]);

    let windows = format!("\u{feff}{}", SHOP.replace('\n', "\r\n"));
    assert_eq!(project.check(&windows).unwrap(), checked);
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(project.check(utf16).unwrap(), checked);
}

#[test]
fn ports_are_kept_for_previews_and_never_published() {
    let project = Project::new();
    let ports = r#"ports: [3000, "8080:80", "[::1]:90-91:9000-9001", "127.0.0.1::22", ":23", 53/udp, {target: 443, published: "8443"}]"#;
    let checked = project.check(web(ports)).unwrap();
    let found =
        Vec::from_iter(checked.services["web"].ports.iter().map(|port| (port.container, port.published)));
    assert_eq!(
        found,
        [
            (22, None),
            (23, None),
            (80, Some(8080)),
            (443, Some(8443)),
            (3000, None),
            (9000, Some(90)),
            (9001, Some(91))
        ]
    );
    assert!(checked.notices[0].starts_with("compose.yaml: services.web.ports: nothing is published"));
    assert_eq!(project.web(ports), project.web(""));
}

#[test]
fn what_would_reach_beyond_the_session_but_is_not_needed_is_left_out_with_a_notice() {
    let project = Project::new();
    for keys in [
        "labels: [traefik.enable=true]",
        "logging: {driver: syslog}",
        "platform: linux/arm64",
        "pull_policy: always",
        "dns: 192.0.2.1",
        "extra_hosts: ['host.docker.internal:host-gateway']",
        "oom_score_adj: -1000",
        "ulimits: {memlock: -1}",
        "deploy: {replicas: 500}",
        "^networks: {a: {internal: true}}",
        "^networks: {default: {name: host}}",
        "^secrets: {a: {name: others, file: shop.env}}",
        "volumes: ['/etc/localtime:/etc/localtime:ro', /usr/share/zoneinfo/UTC:/zone]",
        "volumes: [{type: bind, source: /etc/timezone, target: /etc/timezone}]",
    ] {
        assert_eq!(project.web(keys), project.web(""), "{keys}");
        assert!(project.check(web(keys)).unwrap().notices[0].contains(": ignored, because "), "{keys}");
    }
    let harmless = "privileged: false\ndevices: []\nnetwork_mode: bridge\nsecurity_opt: [no-new-privileges:true]\nx-a: {pid: host}";
    assert_eq!(project.check(web(harmless)), project.check(web("")));
}

#[test]
fn a_file_can_lower_limits_but_not_raise_them() {
    let project = Project::new();
    let limits = |keys| {
        ["mem_limit", "memswap_limit", "cpu_quota", "pids_limit"].map(|key| project.web(keys)[key].clone())
    };
    let most = [json!(MEMORY.to_string()), json!(MEMORY.to_string()), json!(200_000), json!(8192)];
    for keys in [
        "",
        "mem_limit: 64g\ncpus: 64\npids_limit: 99999",
        "mem_limit: 0\ncpus: 0\npids_limit: -1\nmemswap_limit: -1",
    ] {
        assert_eq!(limits(keys), most, "{keys}");
    }
    let lower = "deploy: {resources: {limits: {memory: 64M, cpus: '0.5', pids: 9}}}";
    assert_eq!(limits(lower), [json!("67108864"), json!("67108864"), json!(50_000), json!(9)]);

    let long = project.web("shm_size: 1t\nstop_grace_period: 99h\nulimits: {nofile: -1}");
    assert_eq!((&long["shm_size"], &long["stop_grace_period"]), (&most[0], &json!("30000ms")));
    assert_eq!(long["ulimits"]["nofile"], 262_144);
    assert_eq!(project.web("cap_drop: [all]\ncap_add: [CAP_CHOWN]")["cap_add"], json!(["CHOWN"]));
}

#[test]
fn variables_come_only_from_the_workspace() {
    let project = Project::new();
    assert!(std::env::var("PATH").is_ok());
    let keys = "environment: {A: '${PATH}', PATH: , B: $PWD, PIN: 0123, HTTP_PROXY: other}";
    assert_eq!(
        project.web(keys)["environment"],
        json!({"A": "", "B": "/workspace", "PIN": "0123", "HTTP_PROXY": "relay"})
    );
    assert_eq!(
        project.check(web(keys)).unwrap().notices,
        ["compose.yaml: $PATH is not set in .env, so it is empty"]
    );
    assert_eq!(encode(&json!({"a$": ["${B}"]})), br#"{"a$":["$${B}"]}"#);

    fs::remove_file(project.workspace.join(".env")).unwrap();
    project.write(".env/bin/python", "");
    assert!(project.check(web("")).is_ok());
}

#[test]
fn a_guarded_path_is_read_only_however_it_is_mounted() {
    let mut checked =
        Project::new().check(web("volumes: [.:/app]\n^  b: {image: b, volumes: ['.:/app:ro']}")).unwrap();
    checked.note_guarded(&[".git".into()]);
    assert!(matches!(&checked.notices[..], [only] if only.starts_with("web gets each mount")));

    let service = Project::new().web("volumes: ['${PWD}:/app', './.git/hooks:/hooks', './src/../src:/src']");
    let mounts = service["volumes"].as_array().unwrap().iter();
    assert_eq!(
        mounts.map(|mount| json!([mount["source"], mount["target"], mount["read_only"]])).collect::<Value>(),
        json!([
            ["/pinned/", "/app", true],
            ["/pinned/.git/hooks", "/hooks", true],
            ["/pinned/src", "/src", false],
        ])
    );
}

#[test]
fn an_anonymous_volume_is_one_of_the_sessions_own() {
    let project = Project::new();
    let checked = project.check(web("volumes: [/app/node_modules]")).unwrap();
    let (key, rendered) = (checked.volumes.first().unwrap(), project.render(&checked));
    assert_eq!(rendered["services"]["web"]["volumes"][0]["source"], *key);
    assert_eq!(
        rendered["volumes"][key],
        json!({"name": format!("p_{key}"), "labels": {"berth.session": "s"}})
    );
}

#[test]
fn a_volume_is_the_sessions_own_whatever_name_the_file_gives_it() {
    let project = Project::new();
    let checked = project.check(web("volumes: [data:/data]\n^volumes: {data: {name: others}}")).unwrap();
    assert_eq!(project.render(&checked)["volumes"]["data"]["name"], "p_data");
    assert!(checked.notices[0].starts_with("compose.yaml: volumes.data.name: ignored"));
}

#[test]
fn included_and_extended_files_are_read_from_their_own_directories() {
    let project = Project::new();
    project.write("db/.env", "TAG=17\nDEBUG_PORT=1");
    project.write(
        "db/compose.yaml",
        "include: [../compose.yaml]\nservices: {db: {image: 'pg:$TAG-$DEBUG_PORT', volumes: [./init:/init]}}",
    );
    project.write("base/base.yaml", "services: {base: {volumes: [./a:/a, ./b:/b], environment: [A=1, B=1]}}");
    let keys = "extends: {file: base/base.yaml, service: base}\nvolumes: [./b:/b]\nenvironment: {B: 2}\nlinks: [db:pg]\n^include: [db/compose.yaml]";
    let checked = project.check(web(keys)).unwrap();
    let sources = |name: &str| {
        Vec::from_iter(checked.services[name].binds.iter().map(|bind| bind.source.to_str().unwrap()))
    };
    assert_eq!((sources("web"), sources("db")), (vec!["base/a", "b"], vec!["db/init"]));
    assert_eq!(checked.services["db"].image, Image::Named("pg:17-9230".into()));
    assert!(checked.services["db"].aliases.contains("pg"));
    assert_eq!(project.web(keys)["environment"], json!({"A": "1", "B": "2", "HTTP_PROXY": "relay"}));
}

#[test]
fn a_service_in_a_profile_is_checked_and_started_only_when_that_is_active() {
    let project = Project::new();
    let file = web("^  debug: {image: a, profiles: [tools], privileged: true}");
    assert_eq!(project.check(&file).unwrap().services.len(), 1);
    project.write(".env", "COMPOSE_PROFILES=other,tools");
    assert!(project.refusal(&file).contains("services.debug.privileged"));
}

#[test]
fn json_within_a_string_stays_a_string() {
    let project = Project::new();
    assert_eq!(project.web(&format!("x-a: {}", crate::fuzz::json_within_strings())), project.web(""));
}

//! What Berth renders from a Compose file, as the real Compose reads it.

use std::{fs, path::Path, process::Command};

use berth::compose::{self, Allowed, Placement};
use serde_json::{Value, json};

use crate::support::stack;

const SHOP: [(&str, &str); 3] = [
    ("compose.yaml", include_str!("shop.yaml")),
    (".env", include_str!("dot.env")),
    ("shop.env", include_str!("shop.env")),
];
/// Berth sets these itself. Every other key must mean what it meant in the file.
const ADAPTED: &str = "cap_add cap_drop container_name cpu_period cpu_quota expose init labels logging mem_limit \
    memswap_limit networks pids_limit ports security_opt";

/// The project as Compose reads it from the files, and as it reads what Berth makes of them.
fn both_readings(files: &[(&str, &str)]) -> [Value; 2] {
    let directory = tempfile::tempdir().unwrap();
    let workspace = directory.path().canonicalize().unwrap();
    files.iter().for_each(|(name, text)| fs::write(workspace.join(name), text).unwrap());
    let checked = compose::check(&workspace, Path::new("compose.yaml"), &Allowed { build: true }).unwrap();
    let rendered = checked.render(&Placement {
        project: "shop",
        labels: [("berth.session".into(), "s".into())].into(),
        network: "shop",
        memory: 1 << 30,
        cores: 2,
        environment: [].into(),
        guarded: &[],
        source: &|path| workspace.join(path).components().collect(),
        builds: Path::new("/builds"),
    });
    fs::write(workspace.join("rendered.json"), compose::encode(&rendered)).unwrap();

    // What is in Compose's own environment must not show in the second.
    let host = [("NOWHERE", "the host"), ("HOSTNAME", "the host"), ("word", "the host")];
    [("compose.yaml", &[][..]), ("rendered.json", &host)].map(|(file, environment)| {
        let output = Command::new(stack::compose())
            .args(["--project-name", "shop", "--file", file, "config", "--format", "json"])
            .env_clear()
            .envs(environment.iter().copied())
            .current_dir(&workspace)
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && (file == "compose.yaml" || said.is_empty()), "{file}: {said}");
        serde_json::from_slice(&output.stdout).unwrap()
    })
}

fn meaning(project: &Value) -> Value {
    let mut services = project["services"].clone();
    for service in services.as_object_mut().unwrap().values_mut() {
        service.as_object_mut().unwrap().retain(|key, _| !ADAPTED.split(' ').any(|adapted| adapted == key));
        if let Some(Value::Object(environment)) = service.get_mut("environment") {
            environment.retain(|_, value| !value.is_null());
        }
        if let Some(Value::Array(mounts)) = service.get_mut("volumes") {
            for mount in &mut *mounts {
                *mount = json!([mount["target"], mount["type"], mount["source"], mount["read_only"]]);
            }
            mounts.sort_by_key(Value::to_string);
        }
    }
    services
}

#[test]
fn an_ordinary_project_means_the_same_once_it_is_rendered() {
    let [original, rendered] = both_readings(&SHOP);
    assert_eq!(meaning(&rendered), meaning(&original));
    assert_eq!(rendered["volumes"]["data"]["name"], original["volumes"]["data"]["name"]);
    assert_eq!(rendered["services"]["cache"]["networks"], json!({"default": {"aliases": ["redis"]}}));
    assert!(
        original["services"]["web"]["ports"].is_array() && rendered["services"]["web"]["ports"].is_null()
    );
}

#[test]
fn compose_accepts_the_builds_secrets_and_limits_that_are_rendered() {
    let file = "
services:
  app:
    build: {context: ., dockerfile_inline: FROM scratch, args: [A=1], target: dev}
    image: app
    secrets: [key, token]
    configs: [{source: motd, target: /etc/motd}]
    volumes: [/cache, {type: tmpfs, target: /run, tmpfs: {size: 1m, mode: 0700}}]
    deploy: {resources: {limits: {memory: 64M, cpus: 0.5, pids: 9}}}
    cap_drop: [ALL]
  worker: {image: app, links: ['app:api'], healthcheck: {disable: true}, ulimits: {nofile: 99}}
secrets: {key: {file: key}, token: {environment: TOKEN}}
configs: {motd: {content: 'costs $$5'}}";
    let [original, rendered] = both_readings(&[("compose.yaml", file), (".env", "TOKEN=t"), ("key", "k")]);
    let app = &rendered["services"]["app"];
    assert_eq!(app["build"]["context"], "/builds/app/context");
    assert_eq!(app["image"], rendered["services"]["worker"]["image"]);
    assert_eq!(
        json!([app["mem_limit"], app["cpu_quota"], app["pids_limit"]]),
        json!(["67108864", 50_000, 9])
    );
    assert_eq!(app["tmpfs"], json!(["/run:size=1048576,mode=700"]));
    assert_eq!(app["volumes"][0]["target"], "/run/secrets/key");
    assert_eq!(rendered["configs"]["config.motd"]["content"], original["configs"]["motd"]["content"]);
    assert_eq!(rendered["configs"]["secret.token"]["content"], "t");
}

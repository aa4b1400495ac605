use super::*;
use crate::fuzz::{assert_one_short_line, cases};

/// Written apart from the rules, so that a new key in the output needs a second thought.
const HARMLESS: &str = "image build pull_policy command entrypoint user group_add working_dir hostname domainname \
    stop_signal stop_grace_period init read_only stdin_open tty restart healthcheck depends_on environment volumes \
    tmpfs configs networks extra_hosts sysctls ulimits shm_size labels cap_add cap_drop security_opt logging \
    mem_limit memswap_limit pids_limit cpu_period cpu_quota";
const WORDS: &[&str] = &[
    "out",
    "./out",
    "./out/..",
    "../outside",
    "../outside/a.env",
    "linked.env",
    "/",
    "/workspace",
    "./src",
    ".",
    "~",
    "./.git",
    "$PWD",
    "${",
    "$$",
    "${A:-..}",
    "host",
    "false",
    "<<",
    "*common",
    "&a ",
    "!!str ",
    "x-",
    "---\n",
    "? ",
];
const MORE: [&str; 3] = [
    "build: {context: src, dockerfile: ../Dockerfile, target: a, args: [A, B=1]}\nvolumes: [.:/app, /app/cache]",
    "secrets: [a, {source: b, target: /b}]\n^secrets: {a: {file: shop.env}, b: {environment: DB_PASSWORD}}",
    "volumes: [{type: tmpfs, target: /t, tmpfs: {size: 1m, mode: 0700}}]\ncap_drop: [ALL]\ncpus: 0.5\nmem_limit: 1g",
];

#[test]
fn nothing_that_is_accepted_has_a_forbidden_key_or_a_path_outside() {
    let project = Project::new();
    let refused = refused::CASES.iter().map(|(keys, ..)| web(keys));
    let accepted = MORE.map(web).into_iter().chain([SHOP.into()]).cycle().take(60);
    let (corpus, mut passed) = (Vec::from_iter(refused.chain(accepted)), 0);
    for case in cases(&corpus, WORDS, 1500) {
        match project.check(&*case) {
            Ok(checked) => {
                checked.notices.iter().for_each(|notice| assert_one_short_line(notice));
                assert_confined(&project, &checked);
                passed += 1;
            }
            Err(error) => {
                assert_one_short_line(&error.message);
                assert!(!error.message.contains(CANARY));
            }
        }
    }
    assert!(passed > 0);
}

fn assert_confined(project: &Project, checked: &Checked) {
    let rendered = project.render(checked);
    let encoded = String::from_utf8(encode(&rendered)).unwrap();
    assert!(
        encoded.len() < 16 << 20 && !encoded.contains(CANARY) && !format!("{checked:?}").contains(CANARY)
    );
    let entries = |value: &Value| value.as_object().unwrap().clone();
    assert_eq!(
        Vec::from_iter(entries(&rendered).keys()),
        ["name", "services", "networks", "volumes", "configs"]
    );
    assert_eq!(rendered["networks"], json!({"default": {"name": "n", "external": true}}));
    for (key, volume) in entries(&rendered["volumes"]) {
        assert_eq!(volume, json!({"name": format!("p_{key}"), "labels": {"berth.session": "s"}}));
    }
    assert!(entries(&rendered["configs"]).values().all(|config| entries(config).keys().eq(["content"])));

    for (name, service) in entries(&rendered["services"]) {
        for key in entries(&service).keys() {
            assert!(HARMLESS.split(' ').any(|harmless| harmless == key), "{key}");
        }
        assert_eq!(service["labels"], json!({"berth.session": "s"}));
        assert_eq!(service["cap_drop"], json!(["ALL"]));
        assert_eq!(service["security_opt"], json!(["no-new-privileges:true"]));
        assert!(
            !["ALL", "ADMIN", "RAW", "MKNOD"]
                .iter()
                .any(|name| service["cap_add"].to_string().contains(name))
        );
        assert!((1..=MEMORY).contains(&service["mem_limit"].as_str().unwrap().parse().unwrap()));
        assert!((1..=8192).contains(&service["pids_limit"].as_u64().unwrap()));
        assert!((1..=200_000).contains(&service["cpu_quota"].as_u64().unwrap()));
        assert!(entries(&service["environment"]).values().all(Value::is_string));
        if let Some(build) = service.get("build") {
            assert_eq!(service["image"], format!("berth.invalid/p:{name}"));
            assert_eq!(
                Path::new(build["context"].as_str().unwrap()).ancestors().nth(2),
                Some(&*project.builds())
            );
            assert!(entries(&build["args"]).values().all(Value::is_string));
        }
        for mount in service["volumes"].as_array().unwrap() {
            let source = mount["source"].as_str().unwrap();
            if mount["type"] == "volume" {
                assert!(rendered["volumes"].get(source).is_some());
                continue;
            }
            let relative = Path::new(source).strip_prefix("/pinned").unwrap();
            assert!(relative.iter().all(|part| part != ".."));
            let real = project.workspace.join(relative).ancestors().find_map(|path| path.canonicalize().ok());
            assert!(real.unwrap().starts_with(&project.workspace));
            assert!(
                relative.iter().next().is_some_and(|first| first != ".git") || mount["read_only"] == true
            );
        }
    }
}

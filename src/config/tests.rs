use std::{env, fs};

use berth_actors::{limits::MIB, network::Network};

use super::*;

const SHIPPED: &str = include_str!("../../config/config.toml");

fn read(bytes: impl AsRef<[u8]>) -> Result<Settings> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("config.toml");
    fs::write(&path, bytes).unwrap();
    load(&path)
}

/// Prose follows "# ", and a setting follows a bare "#".
fn uncommented() -> String {
    SHIPPED
        .lines()
        .filter(|line| !line.starts_with("# "))
        .flat_map(|line| [line.trim_start_matches('#'), "\n"])
        .collect()
}

#[test]
fn an_absent_file_and_the_shipped_one_give_the_defaults() {
    let directory = tempfile::tempdir().unwrap();
    assert_eq!(load(&directory.path().join("config.toml")), Ok(Settings::default()));
    assert_eq!(read(SHIPPED), Ok(Settings::default()));
    assert_eq!(load(directory.path()).unwrap_err().code, Code::InvalidConfig);
}

#[test]
fn the_shipped_file_loads_when_uncommented() {
    let settings = read(uncommented()).unwrap();
    assert_eq!((settings.default_memory, settings.max_memory), (Some(4096 * MIB), Some(16384 * MIB)));
    assert_eq!(settings.profiles["default"], Profile::default());
    assert_eq!(settings.previews.url_of("a", 1), "https://a.preview.example.com/");
    let node = Profile {
        install: vec!["npm ci".into()],
        install_timeout: Profile::default().install_timeout,
        image: "node:24".into(),
        network: Network::Allow(
            ["*.npmjs.org", "github.com:443", "localhost:11434"].map(|entry| entry.parse().unwrap()).into(),
        ),
        memory: Some(8192 * MIB),
        warm: Some(2),
        mounts: vec![env::home_dir().unwrap().join(".nvm"), "/opt/tools".into()],
        env: [("NODE_ENV".into(), "development".into())].into(),
        env_file: Some("/etc/berth/node.env".into()),
        credentials: Some("/etc/berth/node-credentials".into()),
        after_turn: Some(r#"logger "$BERTH_SESSION: turn $BERTH_TURN $BERTH_OUTCOME""#.into()),
        agent_args: [("claude".into(), vec!["--model".into(), "opus".into()])].into(),
        permissions: Permissions::Ask,
        git_name: Some("Build Agent".into()),
        git_email: Some("agent@example.com".into()),
        turn_timeout: Some(std::time::Duration::from_mins(90)),
        max_cost: Some(2.5),
        compose_build: true,
        push: true,
        after_push: Some(
            r#"gh pr create --repo "$BERTH_REMOTE" --head "$BERTH_BRANCH" --title "$BERTH_BRANCH" --body """#
                .into(),
        ),
    };
    assert_eq!(settings.profiles["node"], node);
    assert_eq!(settings.agents.keys().collect::<Vec<_>>(), ["claude", "codex", "my-agent", "shell"]);
    assert_eq!(settings.agents["my-agent"].driver, Driver::StreamJson);
    assert_eq!(settings.agents["my-agent"].command[0], "my-agent");
    assert_eq!(settings.agents["my-agent"].secrets, ["MY_AGENT_KEY"]);
}

#[test]
fn an_entry_for_a_built_in_agent_changes_only_what_it_names() {
    let agents =
        read("agents.claude.command = ['/opt/claude']\nagents.other.driver = 'claude'").unwrap().agents;
    let built_in = Agent::built_in().remove("claude").unwrap();
    assert_eq!(agents["other"], built_in);
    assert_eq!(agents["claude"], Agent { command: vec!["/opt/claude".into()], ..built_in });
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let clean = "chaos = true\nprofiles.a.env.TEXT = '''\none\ntwo'''\n";
    let settings = read(clean).unwrap();
    assert!(settings.chaos);
    assert_eq!(read(format!("\u{feff}{}", clean.replace('\n', "\r\n"))), Ok(settings));
}

#[test]
fn sizes_are_binary_however_they_are_written() {
    for (text, mib) in [
        ("'512m'", 512),
        ("'4g'", 4096),
        ("'4 GiB'", 4096),
        ("'1.5GB'", 1536),
        ("'6144k'", 6),
        ("'6291456'", 6),
        ("6_291_456", 6),
    ] {
        assert_eq!(read(format!("max_memory = {text}")).unwrap().max_memory, Some(mib * MIB), "{text}");
    }
}

#[test]
fn a_mistake_gets_one_line_with_its_place_and_fix() {
    for (text, expected) in [
        ("\nchoas = true", ":2: choas: there is no such key; did you mean \"chaos\"?"),
        ("CHAOS = true", "did you mean \"chaos\"?"),
        ("\n\n[profile.a]", ":3: profile: there is no such key; did you mean \"profiles\"?"),
        (
            "[profiles.a]\n\nimgae = 'x'",
            ":3: profiles.a.imgae: there is no such key; did you mean \"image\"?",
        ),
        ("[profiles.a]\n\"x\\ny\" = 1", "use one of: image, network, "),
        ("[profiles]\nimage = 'x'", ":2: profiles.image: expected a section"),
        ("[profiles.'a/b']", "not a valid name"),
        ("chaos = 'true'", "without quotes"),
        ("chaos = true\nchaos = true", ":2: this is not valid TOML: duplicate key"),
        ("\nmax_memory = 4g", ":2: this is not valid TOML"),
        ("max_memory = 512", "512 bytes is below Docker's minimum"),
        ("max_memory = 6291455", "below Docker's minimum"),
        ("max_memory = -1", "not a size"),
        ("max_memory = '1,5g'", "not a size"),
        ("max_memory = '9e'", "not a size"),
        ("max_memory = 1.5", "expected a size"),
        ("profiles.a.image = ''", "not an image"),
        ("profiles.a.image = 'Host'", "not an image"),
        ("profiles.a.image = 'host.'", "not an image"),
        ("chaos =\u{a0}true", "U+00A0"),
        ("max_memory = “4g”", "U+201C"),
        ("profiles.a.network = 'pubic'", "did you mean \"public\"?"),
        (
            "profiles.a.network = [\n'https://a.test']",
            ":2: profiles.a.network: \"https://a.test\" is not a host",
        ),
        ("profiles.a.network = ['localhost']", "needs a port"),
        ("gateway.proxy = 'socks5://a.test'", "write it like \"http://"),
        ("gateway.dns = ['a.test']", "not an address"),
        ("profiles.a.mounts = '/opt'", "expected a list"),
        ("profiles.a.mounts = [\n'/opt',\n'tools']", ":3: profiles.a.mounts: \"tools\" must start with"),
        ("profiles.a.mounts = ['~bob/x']", "must start with"),
        ("profiles.a.mounts = ['/opt/..']", "must start with"),
        ("profiles.a.mounts = ['/']", "whole filesystem"),
        ("profiles.a.env.PORT = 80", "profiles.a.env.PORT: expected text in quotes"),
        ("profiles.a.env.'A=B' = ''", "variable's name"),
        ("profiles.a.env.A = \"\\u0000\"", "NUL"),
        ("\n[agents.shell]", ":2: agents.shell: this agent is built in"),
        ("[agents.a]\ncommand = ['x']", ":1: agents.a: it has no driver"),
        ("[agents.a]\ndriver = 'stream-json'", "it has no command"),
        ("[agents.a]\ndriver = 'stream-json'\ncomand = ['x']", "did you mean \"command\"?"),
        ("[agents.a]\ndriver = 'stream_json'", "did you mean \"stream-json\"?"),
        ("[agents.a]\ncommand = []", ":2: agents.a.command: it names no program"),
    ] {
        let error = read(text).unwrap_err();
        assert_eq!(error.code, Code::InvalidConfig);
        assert!(error.message.contains("config.toml:") && !error.message.contains('\n'), "{error}");
        assert!(error.message.contains(expected), "{text:?} gave: {error}");
    }
    assert!(read(b"\nprofiles.a.env.A = 'caf\xe9'").unwrap_err().message.contains(":2: this is not UTF-8"));
}

#[test]
fn an_image_may_have_a_registry_a_tag_or_a_digest() {
    for image in ["localhost:5000/team/app:RC-1", "app@sha256:0a1b", "sha256:0a1b"] {
        assert_eq!(read(format!("profiles.a.image = '{image}'")).unwrap().profiles["a"].image, image);
    }
}

//! A repository's `berth.toml`, which anyone who can commit or prompt may have written.

use std::{
    io,
    path::{Component, Path, PathBuf},
};

use berth_actors::model::{Code, RepoConfig, Result};

use super::{
    parse,
    reader::{Parsed, Value},
    values,
};
use crate::workspace::read_beneath;

pub const FILE: &str = "berth.toml";
const FILE_BYTES: u64 = 64 << 10;
/// Limits that only the operator sets, as Berth, Docker and Compose spell them.
const LIMITS: &[&str] = &["memory", "mem_limit", "cpu", "cpus", "pids", "pids_limit"];

/// An absent file gives the defaults. Blocks.
pub fn read_repo_config(workspace: &Path) -> Result<RepoConfig> {
    let bytes = read_beneath(workspace, Path::new(FILE), FILE_BYTES).map_err(|error| {
        let is_denied = error.kind() == io::ErrorKind::PermissionDenied;
        let code = if is_denied { Code::PermissionDenied } else { Code::InvalidConfig };
        code.error(format_args!("can't read {FILE}: {error}"))
    })?;
    bytes.map_or_else(|| Ok(RepoConfig::default()), |bytes| parse(FILE, &bytes, repo_config))
}

fn repo_config(value: &Value) -> Parsed<RepoConfig> {
    value.table(|table| {
        let ignored = LIMITS.iter().filter(|key| table.ignore(key));
        let warnings = ignored
            .map(|key| format!("{FILE}: {key} is ignored; only Berth's own config sets a session's limits"));
        Ok(RepoConfig {
            warnings: warnings.collect(),
            install: table.get("install", values::shell_commands)?,
            compose: table.get("compose", workspace_path)?,
        })
    })
}

fn workspace_path(value: &Value) -> Parsed<PathBuf> {
    let text = value.text()?;
    let path: PathBuf = Path::new(&text).components().filter(|part| *part != Component::CurDir).collect();
    if path.file_name().is_none() || !path.components().all(|part| matches!(part, Component::Normal(_))) {
        return Err(value.problem("name a file in the repository, like \"compose.yaml\", with no \"..\""));
    }
    Ok(path)
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use rustix::fs::{CWD, FileType, Mode, mknodat};

    use super::*;

    fn read_after(prepare: impl FnOnce(&Path)) -> Result<RepoConfig> {
        let outside = tempfile::tempdir().unwrap();
        let workspace = outside.path().canonicalize().unwrap().join("workspace");
        fs::create_dir(&workspace).unwrap();
        fs::write(outside.path().join("secret"), "install = [\"secret\"]").unwrap();
        fs::write(workspace.join("inner"), "install = [\"inner\"]").unwrap();
        prepare(&workspace.join(FILE));
        read_repo_config(&workspace)
    }

    fn read(text: impl AsRef<[u8]>) -> Result<RepoConfig> {
        read_after(|file| fs::write(file, text).unwrap())
    }

    #[test]
    fn a_file_saved_on_windows_reads_like_a_clean_one() {
        let clean = "install = [\"npm ci\", '''\na\nb''']\ncompose = \"./dev/compose.yaml\"\n";
        let expected = RepoConfig {
            install: Some(vec!["npm ci".into(), "a\nb".into()]),
            compose: Some("dev/compose.yaml".into()),
            warnings: Vec::new(),
        };
        assert_eq!(read(clean), Ok(expected.clone()));
        assert_eq!(read(format!("\u{feff}{}", clean.replace('\n', "\r\n"))), Ok(expected));
        assert_eq!(read_after(|_| {}), Ok(RepoConfig::default()));
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (text, expected) in [
            ("\ninstal = []", "berth.toml:2: instal: there is no such key; did you mean"),
            ("\n\ninstall = \"npm ci\"", "berth.toml:3: install: expected a list"),
            ("install = [\n\"a\",\n1]", "berth.toml:3: install: expected text"),
            ("compose = \"../compose.yaml\"", "berth.toml:1: compose: name a file in the repository"),
            ("compose = \"/etc/compose.yaml\"", "berth.toml:1: compose: name a file in the repository"),
            ("compose = \".\"", "berth.toml:1: compose: name a file in the repository"),
            ("network = \"bridge\"", "berth.toml:1: network: there is no such key"),
            ("install = [", "berth.toml:1: this is not valid TOML"),
        ] {
            let error = read(text).unwrap_err();
            assert!(error.message.starts_with(expected), "{text:?}: {error}");
            assert!(!error.message.contains("memory"), "{error}");
        }
        assert!(read(format!("install = {}", "[".repeat(60_000))).is_err());
    }

    #[test]
    fn limits_are_ignored_with_a_warning() {
        let config = read("memory = \"900g\"\ncpus = 64\ninstall = [\"make\"]\npids = -1").unwrap();
        assert_eq!(config.install, Some(vec!["make".into()]));
        let keys: Vec<_> = config.warnings.iter().map(|warning| warning.split(' ').nth(1).unwrap()).collect();
        assert_eq!(keys, ["memory", "cpus", "pids"]);
    }

    #[test]
    fn only_a_small_regular_file_in_the_workspace_is_read() {
        let refusal = |prepare: &dyn Fn(&Path)| read_after(prepare).unwrap_err().message;
        assert!(refusal(&|file| symlink("../secret", file).unwrap()).contains("leaves the workspace"));
        let absolute = |file: &Path| symlink(file.with_file_name("../secret"), file).unwrap();
        assert!(refusal(&absolute).contains("leaves the workspace"));
        let pipe = |file: &Path| mknodat(CWD, file, FileType::Fifo, Mode::RWXU, 0).unwrap();
        assert!(refusal(&pipe).contains("not a regular file"));
        let huge = |file: &Path| fs::File::create(file).unwrap().set_len(1 << 40).unwrap();
        assert!(refusal(&huge).contains("limit of 64 KiB"));
        let linked = read_after(|file| symlink("inner", file).unwrap()).unwrap();
        assert_eq!(linked.install, Some(vec!["inner".into()]));
    }
}

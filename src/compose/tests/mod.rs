mod accepted;
mod builds;
mod fuzz;
mod refused;

use std::{fs, os::unix::fs::symlink};

use berth_actors::{limits::MIB, model::Code};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;

const SHOP: &str = include_str!("../../../tests/e2e/compose_files/shop.yaml");
const MEMORY: u64 = 1024 * MIB;
/// It is in every file outside the workspace.
const CANARY: &str = "c4n4ry";

/// A workspace, with links that lead to a directory beside it.
struct Project {
    workspace: PathBuf,
    allowed: Allowed,
    around: TempDir,
}

impl Project {
    fn new() -> Self {
        let around = tempfile::tempdir().unwrap();
        let workspace = around.path().canonicalize().unwrap().join("workspace");
        let project = Self { workspace, allowed: Allowed { build: true }, around };
        project.write(".env", include_str!("../../../tests/e2e/compose_files/dot.env"));
        project.write("shop.env", include_str!("../../../tests/e2e/compose_files/shop.env"));
        project.write("src/main.js", "");
        project.write("Dockerfile", "FROM scratch\n");
        project.write("../outside/a.env", format!("A={CANARY}"));
        project.write("../outside/a.yaml", format!("services: {{base: {{image: {CANARY}}}}}"));
        project.write("../outside/Dockerfile", CANARY);
        project.link("out", "../outside");
        project.link("linked.env", project.workspace.with_file_name("outside").join("a.env"));
        project
    }

    fn write(&self, path: &str, contents: impl AsRef<[u8]>) {
        let path = self.workspace.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    fn link(&self, path: &str, to: impl AsRef<Path>) {
        symlink(to, self.workspace.join(path)).unwrap();
    }

    fn check(&self, file: impl AsRef<[u8]>) -> Result<Checked> {
        self.write("compose.yaml", file);
        check(&self.workspace, Path::new("compose.yaml"), &self.allowed)
    }

    fn builds(&self) -> PathBuf {
        self.around.path().join("builds")
    }

    fn render(&self, checked: &Checked) -> Value {
        checked.render(&Placement {
            project: "p",
            labels: [("berth.session".into(), "s".into())].into(),
            network: "n",
            memory: MEMORY,
            cores: 2,
            environment: [("HTTP_PROXY".into(), "relay".into())].into(),
            guarded: &[".git".into()],
            source: &|path| Path::new("/pinned").join(path),
            builds: &self.builds(),
        })
    }

    /// The service `web`, as rendered.
    #[track_caller]
    fn web(&self, keys: &str) -> Value {
        self.render(&self.check(web(keys)).unwrap())["services"]["web"].clone()
    }

    #[track_caller]
    fn refusal(&self, file: impl AsRef<[u8]>) -> String {
        let error = self.check(file).unwrap_err();
        assert_eq!(error.code, Code::InvalidConfig);
        crate::fuzz::assert_one_short_line(&error.message);
        error.message
    }
}

/// A file whose one service has these keys, a line each. A line that starts with `^` is at the top level.
fn web(keys: &str) -> String {
    let line = |line: &str| line.strip_prefix('^').map_or(format!("    {line}\n"), |top| format!("{top}\n"));
    format!("services:\n  web:\n    image: app\n{}", keys.lines().map(line).collect::<String>())
}

//! Points package managers at `/dep-cache`. Only what they download goes there: their settings, logins,
//! logs and global programs stay in the session's home.

use std::{
    env, fs,
    io::Write,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use crate::layout::inside::{DEP_CACHE, HOME};

const CACHES: [(&str, &str); 5] = [
    ("npm_config_cache", "npm"),
    ("pnpm_config_store_dir", "pnpm"),
    ("YARN_CACHE_FOLDER", "yarn"),
    ("PIP_CACHE_DIR", "pip"),
    ("UV_CACHE_DIR", "uv"),
];
const CARGO_DOWNLOADS: [&str; 2] = ["registry", "git"];
/// The locks that guard those, and the record of their use by which Cargo cleans them.
const CARGO_FILES: [&str; 3] = [".package-cache", ".package-cache-mutate", ".global-cache"];

/// For a container, as `NAME=value`.
pub fn environment() -> impl Iterator<Item = String> {
    let caches = CACHES.iter().map(|(name, directory)| format!("{name}={DEP_CACHE}/{directory}"));
    // No hard link can cross from one mount to another, and uv warns when it finds that out.
    caches.chain([format!("npm_config_logs_dir={HOME}/.npm/_logs"), "UV_LINK_MODE=copy".into()])
}

/// Does, inside the container, what no variable can. It replaces nothing, and a failure costs only a download.
pub fn connect() {
    let home = Path::new(HOME);
    let cargo_home = env::var_os("CARGO_HOME").map_or_else(|| home.join(".cargo"), PathBuf::from);
    link_cargo(&cargo_home, &Path::new(DEP_CACHE).join("cargo"));

    // Before version 11, pnpm's variable is one that makes every npm command print a warning.
    let settings = home.join(".config/pnpm");
    let _ = fs::create_dir_all(&settings)
        .and_then(|()| fs::File::create_new(settings.join("rc")))
        .and_then(|mut file| writeln!(file, "store-dir={DEP_CACHE}/pnpm"));
}

/// `CARGO_HOME` also holds credentials and programs, so it can't be the cache itself.
fn link_cargo(cargo_home: &Path, cache: &Path) {
    if CARGO_DOWNLOADS.iter().all(|name| fs::create_dir_all(cache.join(name)).is_ok()) {
        let _ = fs::create_dir_all(cargo_home);
        for name in CARGO_DOWNLOADS.iter().chain(&CARGO_FILES) {
            let _ = symlink(cache.join(name), cargo_home.join(name));
        }
    }
}

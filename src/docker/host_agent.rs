//! Finds an agent on the host, and the least that a container must see in order to run it.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File, Permissions},
    io::{self, Read, Write},
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
};

use berth_actors::model::hex;
use sha2::{Digest, Sha256};

/// Where installers put programs in a home. A service's PATH has none of them.
const USUAL_PLACES: [&str; 7] = [
    ".local/bin",
    "bin",
    ".claude/local/node_modules/.bin",
    ".npm-global/bin",
    ".bun/bin",
    ".cargo/bin",
    ".opencode/bin",
];
/// Directories with one entry for each version of Node, and where an entry has its programs.
const NODE_VERSIONS: [(&str, &str); 4] = [
    (".nvm/versions/node", "bin"),
    (".local/share/fnm/node-versions", "installation/bin"),
    (".local/share/mise/installs/node", "bin"),
    (".asdf/installs/nodejs", "bin"),
];

pub struct Search {
    directories: Vec<PathBuf>,
    home: PathBuf,
    /// Directories that sessions have written to. A program from one would get a key, and choose its own mounts.
    borrowed: Vec<PathBuf>,
}

#[derive(Debug, PartialEq)]
pub struct Install {
    /// To show at the same place.
    pub parts: Vec<PathBuf>,
    /// The program, after its interpreter if that has to be named.
    command: Vec<PathBuf>,
}

impl Search {
    pub fn of_daemon(borrowed: Vec<PathBuf>) -> Self {
        let home = env::home_dir().and_then(|home| home.canonicalize().ok()).unwrap_or_else(|| "/".into());
        Self { borrowed, ..Self::new(&env::var_os("PATH").unwrap_or_default(), home) }
    }

    fn new(path: &OsStr, home: PathBuf) -> Self {
        // A version manager's shim works only with all of the manager.
        let on_path = env::split_paths(path).filter(|place| place.is_absolute() && !place.ends_with("shims"));
        let nodes = NODE_VERSIONS.iter().flat_map(|(versions, bin)| {
            newest_first(&home.join(versions)).into_iter().map(move |version| version.join(bin))
        });
        let directories = on_path.chain(USUAL_PLACES.map(|place| home.join(place))).chain(nodes).collect();
        Self { directories, home, borrowed: Vec::new() }
    }

    pub fn install(&self, program: &str) -> Option<Install> {
        let found = self.find(program, None)?;
        let real = found.canonicalize().ok()?;
        let mut install = Install { parts: self.tree(&real), command: vec![real.clone()] };
        // The Node beside a package's link is the one that installed it.
        if let Some(interpreter) = interpreter(&real).and_then(|name| self.find(&name, found.parent())) {
            let interpreter = interpreter.canonicalize().ok()?;
            install.parts.extend(self.tree(&interpreter));
            install.command.insert(0, interpreter);
        }
        Some(install)
    }

    pub fn find(&self, program: &str, first: Option<&Path>) -> Option<PathBuf> {
        if program.contains('/') && !program.starts_with('/') {
            return None;
        }
        let directories = first.into_iter().chain(self.directories.iter().map(PathBuf::as_path));
        directories.map(|directory| directory.join(program)).find(|path| {
            path.metadata().is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
                && !self.is_borrowed(path)
        })
    }

    fn is_borrowed(&self, path: &Path) -> bool {
        let mut places = path.ancestors().filter_map(|place| place.canonicalize().ok());
        places.any(|real| self.borrowed.iter().any(|root| real.starts_with(root)))
    }

    fn tree(&self, real: &Path) -> Vec<PathBuf> {
        let package = npm_package(real).or_else(|| codex_package(real));
        let mut parts = package.map_or_else(|| python_environment(real), |package| vec![package]);
        // These hold more than programs.
        parts.retain(|part| {
            let part = part.canonicalize().unwrap_or_default();
            !self.home.join(".local").starts_with(&part) && part.parent() != Some(Path::new("/home"))
        });
        parts.push(real.into());
        parts
    }
}

impl Install {
    /// A link would do for a binary, but a script's interpreter would have to shadow others on the PATH.
    pub fn write_launcher(&self, directory: &Path) -> io::Result<PathBuf> {
        let words =
            self.command.iter().map(|word| format!("'{}' ", word.to_string_lossy().replace('\'', r"'\''")));
        let script = format!("#!/bin/sh\nexec {}\"$@\"\n", words.collect::<String>());
        let name = hex(&Sha256::digest(&script)[..8]);
        let path = directory.join(name);
        if !path.exists() {
            fs::create_dir_all(directory)?;
            let mut draft = tempfile::NamedTempFile::new_in(directory)?;
            draft.write_all(script.as_bytes())?;
            draft.as_file().set_permissions(Permissions::from_mode(0o755))?;
            draft.as_file().sync_all()?;
            // Closed first, because a file that is open for writing can't be run.
            match draft.into_temp_path().persist_noclobber(&path) {
                Err(failure) if failure.error.kind() != io::ErrorKind::AlreadyExists => {
                    return Err(failure.error);
                }
                _ => {}
            }
        }
        Ok(path)
    }
}

/// Every directory that was ever borrowed, as a JSON string a line.
pub fn borrowed_roots(list: &Path) -> Vec<PathBuf> {
    let lines = fs::read_to_string(list).unwrap_or_default();
    lines.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

pub fn remember_borrowed(list: &Path, root: &Path) -> io::Result<()> {
    if borrowed_roots(list).iter().any(|known| known == root) {
        return Ok(());
    }
    // The newline comes first, so that a line cut short by a full disk spoils no other.
    let line = format!("\n{}", serde_json::to_string(root)?);
    File::options().create(true).append(true).open(list)?.write_all(line.as_bytes())
}

fn newest_first(versions: &Path) -> Vec<PathBuf> {
    let mut entries: Vec<_> = fs::read_dir(versions).into_iter().flatten().flatten().collect();
    entries.sort_by_cached_key(|entry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        name.trim_start_matches('v').split('.').map(|number| number.parse::<u32>().ok()).collect::<Vec<_>>()
    });
    entries.iter().rev().map(fs::DirEntry::path).collect()
}

/// The name in `#!/usr/bin/env NAME`.
fn interpreter(script: &Path) -> Option<String> {
    let mut start = Vec::new();
    File::open(script).ok()?.take(256).read_to_end(&mut start).ok()?;
    let line = String::from_utf8_lossy(start.strip_prefix(b"#!")?);
    match line.lines().next()?.split_whitespace().collect::<Vec<_>>()[..] {
        ["/usr/bin/env", name] => Some(name.into()),
        _ => None,
    }
}

/// A global package holds its own dependencies. Any other has them beside it.
fn npm_package(real: &Path) -> Option<PathBuf> {
    let modules = real.ancestors().filter(|directory| directory.ends_with("node_modules")).last()?;
    if !modules.ends_with("lib/node_modules") {
        return Some(modules.into());
    }
    let inside = real.strip_prefix(modules).ok()?;
    let is_scoped = inside.as_os_str().as_bytes().starts_with(b"@");
    Some(modules.iter().chain(inside.iter().take(1 + usize::from(is_scoped))).collect())
}

/// Codex runs its tools through the programs that come with it.
fn codex_package(real: &Path) -> Option<PathBuf> {
    let package = real.ancestors().nth(2)?;
    package.join("codex-package.json").is_file().then(|| package.into())
}

/// A venv, and its Python both where the venv names it and where that leads.
fn python_environment(real: &Path) -> Vec<PathBuf> {
    let prefix =
        |program: &Path| program.parent().filter(|bin| bin.ends_with("bin"))?.parent().map(Path::to_owned);
    let Some(venv) = prefix(real).filter(|venv| venv.join("pyvenv.cfg").is_file()) else { return Vec::new() };
    let settings = fs::read_to_string(venv.join("pyvenv.cfg")).unwrap_or_default();
    let named =
        settings.lines().find_map(|line| Some(Path::new(line.strip_prefix("home = ")?).join("python")));
    let pythons = [venv.join("bin/python").canonicalize().ok(), named];
    let prefixes = pythons.into_iter().flatten().filter_map(|python| prefix(&python));
    let mut parts: Vec<_> = prefixes.filter(|prefix| prefix.is_absolute() && prefix.is_dir()).collect();
    parts.dedup();
    // Conda's base also holds every other environment, and the user's settings.
    let narrow = |prefix: PathBuf| match prefix.join("condabin").is_dir() {
        true => vec![prefix.join("bin"), prefix.join("lib")],
        false => vec![prefix],
    };
    let mut parts: Vec<_> = parts.into_iter().flat_map(narrow).collect();
    parts.push(venv);
    parts
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// Makes a home of files and "-> " links, and gives what would be shown and run, relative to it.
    fn survey(files: &[(&str, &str)]) -> [String; 2] {
        let directory = tempfile::tempdir().unwrap();
        let home = directory.path().canonicalize().unwrap();
        for (name, content) in files {
            let (path, content) = (home.join(name), content.replace('~', home.to_str().unwrap()));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            match content.strip_prefix("-> ") {
                Some(target) => symlink(target, path).unwrap(),
                None => {
                    fs::write(&path, content).unwrap();
                    fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
                }
            }
        }
        let Install { parts, command } = Search::new("".as_ref(), home.clone()).install("agent").unwrap();
        let relative = |path: &PathBuf| path.strip_prefix(&home).unwrap().display().to_string();
        [parts, command].map(|paths| paths.iter().map(relative).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn a_program_in_a_directory_that_was_borrowed_is_never_taken() {
        let directory = tempfile::tempdir().unwrap();
        let top = directory.path().canonicalize().unwrap();
        let (bin, list) = (top.join("project/.venv/bin"), top.join("list"));
        fs::create_dir_all(&bin).unwrap();
        symlink("/bin/sh", bin.join("agent")).unwrap();
        let search = || Search { borrowed: borrowed_roots(&list), ..Search::new(bin.as_ref(), top.clone()) };
        assert!(search().install("agent").is_some());
        remember_borrowed(&list, &top.join("project")).unwrap();
        assert_eq!(search().install("agent"), None);
    }

    #[test]
    fn a_lone_binary_comes_without_its_neighbours() {
        let files = [(".local/bin/agent", "-> ../share/agent/2.1"), (".local/share/agent/2.1", "\x7fELF")];
        assert_eq!(survey(&files), [".local/share/agent/2.1"; 2]);
    }

    #[test]
    fn an_npm_package_comes_with_the_node_that_installed_it() {
        let [parts, command] = survey(&[
            (".nvm/versions/node/v9.0.0/bin/agent", ""),
            (".nvm/versions/node/v24.0.0/bin/node", ""),
            (".nvm/versions/node/v22.1.0/bin/node", ""),
            (".nvm/versions/node/v22.1.0/bin/agent", "-> ../lib/node_modules/@a/b/cli.js"),
            (".nvm/versions/node/v22.1.0/lib/node_modules/@a/b/cli.js", "#!/usr/bin/env node\n"),
        ])
        .map(|paths| paths.replace(".nvm/versions/node/v22.1.0/", ""));
        assert_eq!(parts, "lib/node_modules/@a/b lib/node_modules/@a/b/cli.js bin/node");
        assert_eq!(command, "bin/node lib/node_modules/@a/b/cli.js");
    }

    #[test]
    fn a_venv_comes_with_its_python_but_a_home_is_never_shown() {
        let venv = [
            (".local/bin/agent", "-> ~/tool/bin/agent"),
            ("tool/bin/agent", "#!~/tool/bin/python"),
            ("tool/bin/python", "-> ~/3.12/bin/python"),
            ("tool/pyvenv.cfg", "home = ~/3.12/bin"),
            ("3.12", "-> 3.12.8"),
            ("3.12.8/bin/python", ""),
        ];
        assert_eq!(survey(&venv)[0], "3.12.8 3.12 tool tool/bin/agent");
        assert_eq!(survey(&[("bin/agent", ""), ("pyvenv.cfg", "home = ~/bin")])[0], "bin/agent");
    }
}

//! Programs that some tests need. One that is not installed is unpacked from its Debian package into
//! `target/tmp`, which needs no root.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
};

pub fn busybox() -> PathBuf {
    obtain("busybox-static", "busybox", |path| !Linking::of(path).has_interpreter)
}

pub fn registry() -> PathBuf {
    obtain("docker-registry", "docker-registry", |_| true)
}

pub fn promtool() -> PathBuf {
    obtain("prometheus", "promtool", |_| true)
}

/// Installs a pinned package, such as "name==1.2", once, and gives the directory that holds its files.
pub fn pypi(requirement: &str) -> PathBuf {
    let script = r#"python3 -m pip install --quiet --no-deps --target "$1" "$0""#;
    install_once(requirement, script)
}

/// Runs a script that installs `$0` in the directory `$1`, unless an earlier run got to its end.
pub fn install_once(requirement: &str, script: &str) -> PathBuf {
    let place = Path::new(env!("CARGO_TARGET_TMPDIR")).join(requirement.replace("==", "-"));
    let mut mark =
        fs::File::options().create(true).append(true).open(place.with_added_extension("done")).unwrap();
    mark.lock().unwrap();
    if mark.metadata().unwrap().len() == 0 || !place.exists() {
        fs::remove_dir_all(&place).ok();
        let output = Command::new("sh").args(["-ec", script, requirement]).arg(&place).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "this test needs {requirement}, and could not fetch it:\n{said}");
        std::io::Write::write_all(&mut mark, b"done").unwrap();
    }
    place
}

/// The directory that holds the files of a Debian package.
pub fn debian_package(package: &str) -> PathBuf {
    static UNPACKING: Mutex<()> = Mutex::new(());
    let unpacked = Path::new(env!("CARGO_TARGET_TMPDIR")).join(package);
    let _turn = UNPACKING.lock();
    if !unpacked.exists() {
        unpack(package, &unpacked)
            .unwrap_or_else(|cause| panic!("this test needs the package {package}\n{cause}"));
    }
    unpacked
}

fn obtain(package: &str, program: &str, suits: impl Fn(&Path) -> bool) -> PathBuf {
    static UNPACKING: Mutex<()> = Mutex::new(());
    let unpacked = Path::new(env!("CARGO_TARGET_TMPDIR")).join(package);
    let find = || {
        let path = env::var_os("PATH").unwrap_or_default();
        let places = env::split_paths(&path).chain([unpacked.join("bin"), unpacked.join("usr/bin")]);
        places.map(|place| place.join(program)).find(|path| path.is_file() && suits(path))
    };
    let _turn = UNPACKING.lock();
    let cause = match find() {
        Some(found) => return found,
        None => unpack(package, &unpacked).err().unwrap_or_default(),
    };
    find().unwrap_or_else(|| panic!("this test needs `{program}`: install the package {package}\n{cause}"))
}

fn unpack(package: &str, destination: &Path) -> Result<(), String> {
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    // A fresh machine may have no package lists, and only root may write the system's.
    let script = r#"
        apt-get download "$0" || {
            mkdir -p lists/partial cache
            set -- -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD/cache"
            apt-get "$@" update && apt-get "$@" download "$0"
        } && dpkg -x ./*.deb root"#;
    let output = Command::new("sh").args(["-c", script, package]).current_dir(&scratch).output().unwrap();
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into_owned());
    }
    fs::rename(scratch.path().join("root"), destination).map_err(|error| error.to_string())
}

/// What a 64-bit little-endian ELF file needs at run time.
#[derive(Debug, Default, PartialEq)]
pub struct Linking {
    pub has_interpreter: bool,
    pub needed_libraries: usize,
}

impl Linking {
    pub fn of(path: &Path) -> Self {
        const PT_DYNAMIC: usize = 2;
        const PT_INTERP: usize = 3;
        const DT_NEEDED: usize = 1;
        let elf = fs::read(path).unwrap();
        assert!(elf.starts_with(b"\x7fELF\x02\x01"), "{path:?} is not a 64-bit little-endian ELF file");
        let field = |at: usize, size: usize| {
            elf[at..at + size].iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte))
        };
        let (table, entry_size, entries) = (field(0x20, 8), field(0x36, 2), field(0x38, 2));
        let mut linking = Self::default();
        for header in (0..entries).map(|index| table + index * entry_size) {
            let (start, size) = (field(header + 8, 8), field(header + 32, 8));
            match field(header, 4) {
                PT_INTERP => linking.has_interpreter = true,
                PT_DYNAMIC => {
                    let tags = (start..start + size).step_by(16).map(|entry| field(entry, 8));
                    linking.needed_libraries = tags.filter(|&tag| tag == DT_NEEDED).count();
                }
                _ => {}
            }
        }
        linking
    }
}

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
};

use tar::{Builder, EntryType, Header};
use tempfile::TempDir;

use super::*;

/// It has `src/{file, sub/}`, an empty `into`, and the file `taken`.
struct Scene(TempDir);

impl Scene {
    fn new() -> Self {
        let scene = Self(TempDir::new().unwrap());
        ["src/sub", "into"].iter().for_each(|path| fs::create_dir_all(scene.path(path)).unwrap());
        fs::write(scene.path("src/file"), "new").unwrap();
        fs::write(scene.path("taken"), "old").unwrap();
        scene
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.0.path().join(relative)
    }

    fn copy(&self, from: &str, to: &str) -> anyhow::Result<()> {
        let mut stream = Vec::new();
        pack(&self.path(from), false, &mut stream, |warning| panic!("{warning}"))?;
        self.receive(&stream, from, to)
    }

    fn receive(&self, stream: &[u8], from: &str, to: &str) -> anyhow::Result<()> {
        unpack(stream, Incoming::FromContainer { top: &top_name(Path::new(from)) }, &self.path(to))
    }

    fn names(&self, directory: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(directory)).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}

/// Each entry is a kind, a name and a link's target, none of which is checked.
fn forge(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut tar = Builder::new(Vec::new());
    for &(kind, name, target) in entries {
        let data = if kind.is_file() { &b"evil"[..] } else { b"" };
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_mode(0o6777);
        header.set_size(data.len() as u64);
        header.set_cksum();
        tar.append(&header, data).unwrap();
    }
    tar.into_inner().unwrap()
}

#[test]
fn a_copy_lands_where_dockers_would() {
    for (from, to, expected) in [
        ("src/file", "fresh", Ok("fresh")),
        ("src/file", "taken", Ok("taken")),
        ("src/file", "into", Ok("into/file")),
        ("src", "fresh", Ok("fresh/file")),
        ("src", "fresh/", Ok("fresh/file")),
        ("src/.", "fresh", Ok("fresh/file")),
        ("src", "into", Ok("into/src/file")),
        ("src/", "into/.", Ok("into/src/file")),
        ("src/.", "into", Ok("into/file")),
        ("src/sub/..", "into", Ok("into/file")),
        ("src/file", "fresh/", Err("no directory")),
        ("src/file", "fresh/deeper", Err("No such file")),
        ("src", "taken", Err("not a directory")),
        ("src/file/", "into", Err("Not a directory")),
        ("absent", "into", Err("No such file")),
    ] {
        let scene = Scene::new();
        match (scene.copy(from, to), expected) {
            (Ok(()), Ok(path)) => assert_eq!(fs::read(scene.path(path)).unwrap(), b"new", "{from} {to}"),
            (Err(error), Err(words)) => {
                assert!(format!("{error:#}").contains(words), "{from} {to}: {error:#}")
            }
            (result, _) => panic!("{from} {to}: {result:?}"),
        }
    }
}

#[test]
fn modes_times_links_and_long_names_are_kept() {
    let scene = Scene::new();
    let long = format!("sub/{}", "é".repeat(100));
    fs::hard_link(scene.path("src/file"), scene.path("src").join(&long)).unwrap();
    symlink("/nowhere//at/./all/", scene.path("src/short")).unwrap();
    symlink(&long, scene.path("src/long")).unwrap();
    for (path, mode) in [("src/file", 0o751), ("src/sub", 0o550)] {
        File::open(scene.path(path)).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        fs::set_permissions(scene.path(path), fs::Permissions::from_mode(mode)).unwrap();
    }
    for _ in 0..2 {
        scene.copy("src/.", "into").unwrap();
    }
    for name in ["file", "sub", "short", "long", &long] {
        let [original, copy] = ["src", "into"].map(|side| {
            let path = scene.path(side).join(name);
            let found = path.symlink_metadata().unwrap();
            (found.mode(), found.mtime(), found.nlink(), path.read_link().ok().map(PathBuf::into_os_string))
        });
        assert_eq!(copy, original, "{name}");
    }
    assert_eq!(scene.names("into"), scene.names("src"));
    for path in ["src/sub", "into/sub"] {
        fs::set_permissions(scene.path(path), fs::Permissions::from_mode(0o700)).unwrap();
    }
}

#[test]
fn a_hostile_stream_writes_nothing_outside_its_destination() {
    use EntryType::*;
    let scene = Scene::new();
    let (outside, victim) = (scene.path(""), scene.path("taken"));
    let (outside, victim) = (outside.to_str().unwrap(), victim.to_str().unwrap());
    fs::write(scene.path("into/neighbour"), "old").unwrap();
    let top = (Directory, "d", "");
    let attacks: [&[_]; 13] = [
        &[(Regular, "neighbour", "")],
        &[top, (Regular, "neighbour", "")],
        &[top, (Regular, "d/../neighbour", "")],
        &[top, (Regular, "d/../../taken", "")],
        &[top, (Regular, victim, "")],
        &[top, (Symlink, "d/link", outside), (Regular, "d/link/taken", "")],
        &[top, (Symlink, "d/link", outside), (Directory, "d/link", "")],
        &[top, (Symlink, "d/link", outside), (Link, "d/hard", "d/link/taken")],
        &[top, (Link, "d/hard", victim)],
        &[top, (Link, "d/hard", "neighbour")],
        &[top, (Char, "d/device", "")],
        &[top, (Fifo, "d/pipe", "")],
        &[(Symlink, "d", outside), (Regular, "d/taken", "")],
    ];
    let state = || {
        let files = ["taken", "into/neighbour", ""].map(|path| scene.path(path));
        (
            scene.names(""),
            files.map(|path| {
                (fs::read(&path).ok(), path.metadata().map(|found| (found.mode(), found.nlink())).unwrap())
            }),
        )
    };
    let before = state();
    for attack in attacks {
        assert!(scene.receive(&forge(attack), "d", "into").is_err(), "{attack:?}");
        assert_eq!(state(), before, "{attack:?}");
        fs::remove_dir_all(scene.path("into/d")).ok();
    }

    // A file takes the place of a link to the outside, and is not written through it.
    scene.receive(&forge(&[top, (Symlink, "d/soft", victim)]), "d", "into").unwrap();
    fs::hard_link(victim, scene.path("into/d/hard")).unwrap();
    scene.receive(&forge(&[top, (Regular, "d/soft", ""), (Regular, "d/hard", "")]), "d", "into").unwrap();
    assert_eq!(scene.path("into/d/soft").symlink_metadata().unwrap().mode(), 0o100777);
    // Nor can one copy aim the next, or change the mode of a directory that it only fills.
    for target in [victim, outside] {
        scene.receive(&forge(&[(Symlink, "taken", target)]), "taken", "into/d/planted").unwrap();
        assert!(scene.receive(&forge(&[(Regular, "taken", "")]), "taken", "into/d/planted").is_err());
        fs::remove_file(scene.path("into/d/planted")).unwrap();
    }
    scene.receive(&forge(&[(Directory, ".", "")]), "d/.", "").unwrap();
    assert_eq!(state(), before);
}

#[test]
fn a_stream_that_is_cut_or_endless_is_refused_and_the_old_file_stays() {
    let scene = Scene::new();
    let cut = &forge(&[(EntryType::Regular, "file", "")])[..514];
    assert!(
        format!("{:#}", scene.receive(cut, "file", "taken").unwrap_err()).contains("ended in the middle")
    );
    assert_eq!(fs::read(scene.path("taken")).unwrap(), b"old");
    assert_eq!(scene.names(""), ["into", "src", "taken"]);

    let mut header = Header::new_gnu();
    header.set_entry_type(EntryType::GNULongName);
    header.set_size(1 << 40);
    header.set_cksum();
    let endless = io::Read::chain(&header.as_bytes()[..], io::repeat(b'a'));
    let refusal = unpack(endless, Incoming::Archive, &scene.path("into")).unwrap_err();
    assert!(format!("{refusal:#}").contains("too large"), "{refusal:#}");
}

#[test]
fn a_fuzzed_stream_changes_nothing_but_what_was_asked_for() {
    // Mutating a listing of kinds, names and targets keeps each header's checksum right.
    let corpus = [
        "5 d\n0 d/a\n1 d/b d/a\n5 d/c\n2 d/c/link ../a\n0 d/c/link",
        "5 d\n2 d/link /src\n5 d/other\n0 d/other/file\n1 d/hard d/other/file",
        "5 d\n2 d/link ..\n0 d/neighbour\n2 d/soft /taken\n1 d/hard d/soft\n0 d/hard",
    ];
    let words =
        ["d/link/file", "d/link/neighbour", "d/link", "../file", "/taken", "neighbour", "L", "x", "S", "3"];
    let (scene, mut whole) = (Scene::new(), 0);
    fs::write(scene.path("src/sub/neighbour"), "old").unwrap();
    let state = || {
        let files =
            ["taken", "src/file", "src/sub/neighbour"].map(|path| fs::read(scene.path(path)).unwrap());
        let inodes = ["", "src", "src/sub", "taken", "src/file", "src/sub/neighbour"]
            .map(|path| scene.path(path).metadata().map(|found| (found.mode(), found.nlink())).unwrap());
        (files, inodes, ["", "src", "src/sub"].map(|path| scene.names(path)))
    };
    let before = state();
    for case in crate::fuzz::cases(&corpus, &words, 500) {
        let text = String::from_utf8_lossy(&case).replace('\0', "");
        // Every path stays in the scene, even if a guard fails.
        let text = text.replace(" /", &format!(" {}/", scene.0.path().display()));
        let lines = text.lines().take(20).filter_map(|line| {
            let mut parts =
                line.split(' ').filter(|part| part.len() <= 100 && part.matches("..").count() < 2);
            let kind = EntryType::new(parts.next()?.bytes().next()?);
            Some((kind, parts.next()?, parts.next().unwrap_or_default()))
        });
        whole += usize::from(scene.receive(&forge(&Vec::from_iter(lines)), "d", "src/sub").is_ok());
        let copy = scene.path("src/sub/d");
        fs::remove_file(&copy).or_else(|_| fs::remove_dir_all(&copy)).ok();
        assert_eq!(state(), before);
    }
    assert!(whole > 0);
}

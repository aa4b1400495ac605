//! The `host` image: an almost empty root that the host's own programs are mounted into.
//!
//! Its bytes depend only on the user and on the shape of the host. So does its id, which is why any number
//! of daemons can load it at once and leave nothing dangling.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use berth_actors::model::User;
use berth_actors::model::hex;
use serde_json::json;
use sha2::{Digest, Sha256};
use tar::{EntryType, Header};

use crate::layout::inside;

/// What is shown of the host, where it exists. The targets of links come before the links.
const SHOWN: [&str; 17] = [
    "usr",
    "bin",
    "lib",
    "lib32",
    "lib64",
    "libx32",
    "etc/alternatives",
    "etc/ld.so.cache",
    // Certificates, as Fedora, Arch, SUSE and Debian keep them. Their parents hold private keys.
    "etc/pki/ca-trust/extracted",
    "etc/ca-certificates/extracted",
    "var/lib/ca-certificates",
    "etc/pki/tls/certs",
    "etc/pki/tls/cert.pem",
    "etc/pki/java/cacerts",
    "etc/ssl/certs",
    "etc/ssl/cert.pem",
    "etc/ssl/ca-bundle.pem",
];
/// Docker puts its init in /sbin, so a host's own /sbin has to go elsewhere.
const SEPARATE_SBIN: &str = "/.berth/sbin";
const NSSWITCH: &str = "passwd: files\ngroup: files\nhosts: files dns\n";

pub struct HostLayout {
    pub shares: Vec<Share>,
    /// Each link, and where it leads.
    links: Vec<(PathBuf, PathBuf)>,
}

/// A read-only mount.
pub struct Share {
    pub source: PathBuf,
    pub target: PathBuf,
    is_directory: bool,
}

pub struct HostImage {
    pub tag: String,
    config: String,
    layer: Vec<u8>,
}

enum Node {
    Directory { mode: u32 },
    File(Vec<u8>),
    Link(PathBuf),
}

impl HostLayout {
    pub fn survey(root: &Path) -> Self {
        let mut layout = Self { shares: Vec::new(), links: Vec::new() };
        for name in SHOWN {
            let Ok(source) = root.join(name).canonicalize() else { continue };
            let target = Path::new("/").join(name);
            match layout.shown_at(&source) {
                Some(place) => layout.links.push((target, place)),
                None => layout.shares.push(Share { is_directory: source.is_dir(), source, target }),
            }
        }
        if let Ok(source) = root.join("sbin").canonicalize() {
            let sbin = layout.shown_at(&source).unwrap_or_else(|| {
                layout.shares.push(Share { source, target: SEPARATE_SBIN.into(), is_directory: true });
                SEPARATE_SBIN.into()
            });
            // Python, among others, runs it by this path to find libraries.
            layout.links.push(("/sbin/ldconfig".into(), sbin.join("ldconfig")));
        }
        layout
    }

    fn shown_at(&self, source: &Path) -> Option<PathBuf> {
        self.shares.iter().find_map(|share| {
            let rest = source.strip_prefix(&share.source).ok()?;
            Some(share.target.iter().chain(rest).collect())
        })
    }

    fn search_path(&self) -> String {
        let separate = self.shares.iter().any(|share| share.target == Path::new(SEPARATE_SBIN));
        let sbin = if separate { SEPARATE_SBIN } else { "/sbin" };
        format!("{}:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:{sbin}:/bin", inside::AGENTS)
    }
}

impl HostImage {
    pub fn new(layout: &HostLayout, user: User) -> Self {
        let layer = pack(&files(layout, user));
        let config = json!({
            "architecture": architecture(),
            "os": "linux",
            "created": "1970-01-01T00:00:00Z",
            "config": {"Env": [format!("PATH={}", layout.search_path()), "LANG=C.UTF-8"]},
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", digest(&layer))]},
            "history": [{"created": "1970-01-01T00:00:00Z", "created_by": "berth"}],
        })
        .to_string();
        Self { tag: format!("berth-host:{}", &digest(config.as_bytes())[..16]), config, layer }
    }

    /// In the form that `docker load` reads.
    pub fn into_archive(self) -> Vec<u8> {
        let manifest = json!([{"Config": "config.json", "RepoTags": [self.tag], "Layers": ["layer.tar"]}]);
        pack(&BTreeMap::from([
            ("config.json".into(), Node::File(self.config.into())),
            ("layer.tar".into(), Node::File(self.layer)),
            ("manifest.json".into(), Node::File(manifest.to_string().into())),
        ]))
    }
}

fn files(layout: &HostLayout, user: User) -> BTreeMap<PathBuf, Node> {
    const DIRECTORY: Node = Node::Directory { mode: 0o755 };
    const MOUNTED_FILE: Node = Node::File(Vec::new());

    let mut files = BTreeMap::new();
    let mut add = |path: &Path, node| {
        let path = path.strip_prefix("/").unwrap_or(path);
        for parent in path.ancestors().skip(1).filter(|parent| !parent.as_os_str().is_empty()) {
            files.entry(parent.to_owned()).or_insert(DIRECTORY);
        }
        files.insert(path.to_owned(), node);
    };
    let (passwd, group) = accounts(user);
    for (path, node) in [
        ("/etc/passwd", Node::File(passwd.into())),
        ("/etc/group", Node::File(group.into())),
        ("/etc/nsswitch.conf", Node::File(NSSWITCH.into())),
        ("/etc/os-release", Node::Link("/usr/lib/os-release".into())),
        ("/tmp", Node::Directory { mode: 0o1777 }),
        ("/var/tmp", Node::Directory { mode: 0o1777 }),
        ("/run", DIRECTORY),
        ("/sbin/docker-init", MOUNTED_FILE),
        (inside::BINARY, MOUNTED_FILE),
        (inside::RUN, DIRECTORY),
        (inside::HOME, DIRECTORY),
        (inside::DEP_CACHE, DIRECTORY),
        (inside::WORKSPACE, DIRECTORY),
    ] {
        add(Path::new(path), node);
    }
    for share in &layout.shares {
        add(&share.target, if share.is_directory { DIRECTORY } else { MOUNTED_FILE });
    }
    for (link, place) in &layout.links {
        add(link, Node::Link(place.clone()));
    }
    files
}

/// The contents of /etc/passwd and /etc/group.
fn accounts(User { uid, gid }: User) -> (String, String) {
    let home = inside::HOME;
    let passwd = match uid {
        0 => format!("root:x:0:{gid}:root:{home}:/bin/sh\n"),
        _ => format!("root:x:0:0:root:/root:/bin/sh\nberth:x:{uid}:{gid}:Berth:{home}:/bin/sh\n"),
    };
    let group = match gid {
        0 => "root:x:0:\n".to_owned(),
        _ => format!("root:x:0:\nberth:x:{gid}:\n"),
    };
    (passwd, group)
}

fn pack(files: &BTreeMap<PathBuf, Node>) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, node) in files {
        let (kind, mode, contents) = match node {
            Node::Directory { mode } => (EntryType::Directory, *mode, &[][..]),
            Node::File(contents) => (EntryType::Regular, 0o644, &contents[..]),
            Node::Link(_) => (EntryType::Symlink, 0o777, &[][..]),
        };
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(contents.len() as u64);
        match node {
            Node::Link(place) => archive.append_link(&mut header, path, place),
            _ => archive.append_data(&mut header, path, contents),
        }
        .expect("the paths are relative and the archive is in memory");
    }
    archive.into_inner().expect("the archive is in memory")
}

fn digest(bytes: &[u8]) -> String {
    hex(&Sha256::digest(bytes))
}

/// As Go names it.
fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "x86" => "386",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        "loongarch64" => "loong64",
        same => same,
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::*;

    fn host(directories: &[&str], links: &[(&str, &str)]) -> HostLayout {
        let temporary = tempfile::tempdir().unwrap();
        let root = temporary.path();
        for directory in directories {
            fs::create_dir_all(root.join(directory)).unwrap();
        }
        for (link, place) in links {
            symlink(place, root.join(link)).unwrap();
        }
        HostLayout::survey(root)
    }

    fn debian() -> HostLayout {
        host(
            &["usr/bin", "usr/sbin", "etc/ssl/certs", "etc/ssl/private"],
            &[("bin", "usr/bin"), ("sbin", "usr/sbin")],
        )
    }

    fn shown(layout: &HostLayout) -> Vec<String> {
        let shares = layout.shares.iter().map(|share| share.target.display().to_string());
        let links =
            layout.links.iter().map(|(link, place)| format!("{} -> {}", link.display(), place.display()));
        shares.chain(links).collect()
    }

    #[test]
    fn the_image_depends_only_on_the_user_and_the_hosts_shape() {
        let image = |user| HostImage::new(&debian(), user);
        assert_eq!(image(User::ROOT).into_archive(), image(User::ROOT).into_archive());
        assert_ne!(image(User::ROOT).tag, image(User::UNPRIVILEGED).tag);
        assert_ne!(image(User::ROOT).tag, HostImage::new(&host(&["usr", "bin"], &[]), User::ROOT).tag);
    }

    #[test]
    fn links_into_what_is_mounted_stay_links_and_private_keys_stay_out() {
        assert_eq!(
            shown(&debian()),
            ["/usr", "/etc/ssl/certs", "/bin -> /usr/bin", "/sbin/ldconfig -> /usr/sbin/ldconfig"]
        );
        let fedora = host(
            &["usr", "etc/ssl", "etc/pki/tls/certs", "etc/pki/tls/private"],
            &[("etc/ssl/certs", "../pki/tls/certs")],
        );
        assert_eq!(shown(&fedora), ["/usr", "/etc/pki/tls/certs", "/etc/ssl/certs -> /etc/pki/tls/certs"]);
    }

    #[test]
    fn a_host_with_a_separate_bin_has_it_mounted_and_sbin_left_to_docker() {
        let layout = host(&["usr", "bin", "lib", "sbin"], &[("lib64", "lib")]);
        assert_eq!(
            shown(&layout),
            [
                "/usr",
                "/bin",
                "/lib",
                "/.berth/sbin",
                "/lib64 -> /lib",
                "/sbin/ldconfig -> /.berth/sbin/ldconfig"
            ]
        );
        assert!(layout.search_path().contains(SEPARATE_SBIN));
    }

    #[test]
    fn every_user_has_one_account_with_the_sessions_home() {
        for user in [User::ROOT, User { uid: 1000, gid: 0 }, User::UNPRIVILEGED] {
            let (passwd, group) = accounts(user);
            let own: Vec<_> =
                passwd.lines().filter(|line| line.contains(&format!(":x:{}:", user.uid))).collect();
            assert!(matches!(own[..], [line] if line.contains(inside::HOME)), "{passwd}");
            assert_eq!(group.matches(&format!(":x:{}:", user.gid)).count(), 1, "{group}");
        }
    }
}

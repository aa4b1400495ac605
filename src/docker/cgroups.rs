//! Reads memory figures from the kernel. Docker's own statistics cost a request for each container.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    fs, io,
    path::{Path, PathBuf},
};

use berth_actors::{model::ContainerId, ports::HostMemory};

use crate::workspace::mounts;

const ID_DIGITS: usize = 64;

#[derive(Debug, Clone, Copy)]
enum Version {
    One,
    Two,
}

/// Every method blocks.
pub struct Cgroups {
    /// Where the memory controller is mounted.
    top: Option<(PathBuf, Version)>,
    groups: HashMap<ContainerId, PathBuf>,
    /// The group in which Docker last put a container.
    parent: Option<PathBuf>,
}

impl Cgroups {
    pub fn mounted_in(mount_table: &Path) -> Self {
        let mounts = mounts::read(mount_table).unwrap_or_default();
        // A host may mount both versions, and then the controller is with the first.
        let one = mounts.iter().find(|mount| {
            mount.filesystem == "cgroup" && mount.options.split(',').any(|option| option == "memory")
        });
        let two = mounts.iter().find(|mount| mount.filesystem == "cgroup2");
        let top = (one.map(|mount| (mount.point.clone(), Version::One)))
            .or(two.map(|mount| (mount.point.clone(), Version::Two)));
        Self { top, groups: HashMap::new(), parent: None }
    }

    /// What each of these containers uses. One whose group can't be read is left out.
    pub fn weigh(&mut self, containers: &HashSet<ContainerId>) -> HashMap<ContainerId, u64> {
        let Some((top, version)) = self.top.clone() else { return HashMap::new() };
        self.groups.retain(|id, _| containers.contains(id));
        self.search(top, containers);
        self.groups.iter().filter_map(|(id, group)| Some((id.clone(), version.used(group)?))).collect()
    }

    /// The machine, or a limited group around the containers if that is fuller.
    pub fn host(&self, proc: &Path) -> io::Result<HostMemory> {
        let text = fs::read_to_string(proc.join("meminfo"))?;
        let bytes = |name| Ok::<_, io::Error>(field(&text, name).ok_or(io::ErrorKind::InvalidData)? << 10);
        let total = bytes("MemTotal:")?;
        let available = bytes("MemAvailable:")? + spare_zfs_cache(proc).unwrap_or(0);
        let machine = HostMemory { total, used: total.saturating_sub(available) };
        let (Some((top, version)), Some(parent)) = (&self.top, &self.parent) else { return Ok(machine) };
        let limited = parent.ancestors().take_while(|group| group.starts_with(top)).filter_map(|group| {
            let total = version.limit(group).filter(|&limit| limit < total)?;
            Some(HostMemory { total, used: version.used(group)? })
        });
        let fullness = |memory: &HostMemory| memory.used as f64 / memory.total as f64;
        Ok(limited.fold(machine, |most, next| if fullness(&next) > fullness(&most) { next } else { most }))
    }

    /// A group's place depends on Docker's driver and settings, but its name always holds the id.
    fn search(&mut self, top: PathBuf, containers: &HashSet<ContainerId>) {
        let mut queue: VecDeque<_> = self.parent.iter().cloned().chain([top]).collect();
        while self.groups.len() < containers.len()
            && let Some(directory) = queue.pop_front()
        {
            let entries = fs::read_dir(&directory).into_iter().flatten().flatten();
            for entry in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
                let name = entry.file_name().to_string_lossy().into_owned();
                match name.split(['-', '.', ':']).find(|part| part.len() == ID_DIGITS) {
                    Some(id) => {
                        if let Some(id) = containers.get(&ContainerId(id.into())) {
                            self.groups.insert(id.clone(), entry.path());
                            self.parent = Some(directory.clone());
                        }
                    }
                    None => queue.push_back(entry.path()),
                }
            }
        }
    }
}

impl Version {
    /// Shared memory and tmpfs are on the kernel's lists of anonymous pages, so they count.
    fn used(self, group: &Path) -> Option<u64> {
        let stat = fs::read_to_string(group.join("memory.stat")).ok()?;
        let sum = |names: [&str; 3]| names.iter().map(|name| field(&stat, name)).sum::<Option<u64>>();
        match self {
            // Its total mixes in the kernel's caches of inodes and names, and nothing says how much they are.
            Self::One => sum(["total_active_anon", "total_inactive_anon", "total_unevictable"]),
            Self::Two => {
                let cache = sum(["active_file", "inactive_file", "slab_reclaimable"])?;
                Some(number(&group.join("memory.current"))?.saturating_sub(cache))
            }
        }
    }

    fn limit(self, group: &Path) -> Option<u64> {
        number(&group.join(match self {
            Self::One => "memory.limit_in_bytes",
            Self::Two => "memory.max",
        }))
    }
}

/// ZFS has a cache of its own, which grows to half of RAM or more. It gives that back on demand, down to its
/// minimum, but the kernel doesn't count it as available.
fn spare_zfs_cache(proc: &Path) -> Option<u64> {
    let table = fs::read_to_string(proc.join("spl/kstat/zfs/arcstats")).ok()?;
    let bytes = |name: &str| {
        let row = table.lines().find(|row| row.split_whitespace().next() == Some(name))?;
        row.split_whitespace().next_back()?.parse::<u64>().ok()
    };
    bytes("size")?.checked_sub(bytes("c_min")?)
}

fn number(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

fn field(text: &str, name: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '))?;
    rest.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use berth_actors::limits::MIB;

    use super::*;

    const V1: &str = "40 36 0:36 / TOP/memory rw - cgroup cgroup rw,memory";
    const V2: &str = "46 36 0:42 / TOP/unified rw - cgroup2 cgroup2 rw,nsdelegate";
    const MEMINFO: &str =
        "MemTotal:        8388608 kB\nMemFree:          102400 kB\nMemAvailable:    6291456 kB";

    /// In MiB: a heap of 300, a tmpfs of 64, 900 of page cache, and 40 of the kernel's, 34 of them cache.
    const V2_STAT: &[(&str, u64)] = &[
        ("anon", 300),
        ("file", 964),
        ("kernel", 40),
        ("kernel_stack", 1),
        ("pagetables", 3),
        ("shmem", 64),
        ("file_mapped", 80),
        ("file_dirty", 12),
        ("inactive_anon", 60),
        ("active_anon", 304),
        ("inactive_file", 200),
        ("active_file", 700),
        ("unevictable", 0),
        ("slab_reclaimable", 34),
        ("slab_unreclaimable", 2),
        ("slab", 36),
        ("workingset_refault_file", 5),
    ];
    /// The same, with a part of it in a group further down.
    const V1_STAT: &[(&str, u64)] = &[
        ("cache", 900),
        ("rss", 100),
        ("active_anon", 100),
        ("inactive_anon", 0),
        ("total_cache", 964),
        ("total_rss", 300),
        ("total_shmem", 64),
        ("total_inactive_anon", 60),
        ("total_active_anon", 300),
        ("total_inactive_file", 200),
        ("total_active_file", 700),
        ("total_unevictable", 4),
    ];

    struct Host(tempfile::TempDir);

    impl Host {
        fn new(mounts: &[&str]) -> (Self, Cgroups) {
            let host = Self(tempfile::tempdir().unwrap());
            host.write("mountinfo", &mounts.join("\n").replace("TOP", host.0.path().to_str().unwrap()));
            host.write("meminfo", MEMINFO);
            let cgroups = Cgroups::mounted_in(&host.0.path().join("mountinfo"));
            (host, cgroups)
        }

        fn write(&self, name: &str, text: &str) {
            let path = self.0.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }

        fn group(&self, path: &str, stat: &[(&str, u64)]) {
            let lines: Vec<_> = stat.iter().map(|(name, mib)| format!("{name} {}", mib * MIB)).collect();
            self.write(&format!("{path}/memory.stat"), &lines.join("\n"));
            self.write(&format!("{path}/memory.current"), &(1304 * MIB).to_string());
        }
    }

    fn id(digit: char) -> ContainerId {
        ContainerId(digit.to_string().repeat(ID_DIGITS))
    }

    #[test]
    fn version_2_counts_tmpfs_but_no_cache_under_any_driver() {
        let (host, mut cgroups) = Host::new(&[V2]);
        let rootless = "user.slice/user-1000.slice/user@1000.service/user.slice";
        host.group(&format!("unified/system.slice/docker-{}.scope", id('a')), V2_STAT);
        host.group(&format!("unified/docker/{}", id('b')), V2_STAT);
        host.group(&format!("unified/{rootless}/docker-{}.scope", id('c')), V2_STAT);
        host.group(&format!("unified/docker/{}", id('f')), V2_STAT);
        let weights = cgroups.weigh(&['a', 'b', 'c'].map(id).into());
        assert_eq!(weights, ['a', 'b', 'c'].map(|digit| (id(digit), 370 * MIB)).into());
    }

    #[test]
    fn version_1_counts_tmpfs_but_no_cache_even_beside_version_2() {
        let (host, mut cgroups) = Host::new(&[V2, V1]);
        host.group(&format!("memory/docker/{}", id('a')), V1_STAT);
        assert_eq!(cgroups.weigh(&[id('a')].into()), [(id('a'), 364 * MIB)].into());
    }

    #[test]
    fn a_group_that_is_absent_or_lacks_a_figure_is_unmeasured_and_not_zero() {
        let (host, mut cgroups) = Host::new(&[V2]);
        host.group(&format!("unified/docker/{}", id('a')), &V2_STAT[..3]);
        assert_eq!(cgroups.weigh(&['a', 'b'].map(id).into()), HashMap::new());
        assert_eq!(Host::new(&[]).1.weigh(&[id('a')].into()), HashMap::new());
    }

    #[test]
    fn the_host_is_the_machine_unless_a_group_around_the_containers_is_fuller() {
        let (host, mut cgroups) = Host::new(&[V2]);
        host.group(&format!("unified/docker/{}", id('a')), V2_STAT);
        for group in ["unified/docker", "unified/berth.service"] {
            host.group(group, V2_STAT);
            host.write(&format!("{group}/memory.max"), &(400 * MIB).to_string());
        }
        let proc = host.0.path();
        cgroups.weigh(&[id('a')].into());
        assert_eq!(cgroups.host(proc).unwrap(), HostMemory { total: 400 * MIB, used: 370 * MIB });
        host.write("unified/docker/memory.max", "max");
        assert_eq!(cgroups.host(proc).unwrap(), HostMemory { total: 8192 * MIB, used: 2048 * MIB });
    }

    #[test]
    fn what_zfs_would_give_back_is_not_in_use() {
        let (host, cgroups) = Host::new(&[V2]);
        let rows = [("c_min", 256), ("c_max", 4096), ("size", 1280), ("data_size", 1000)];
        let rows = rows.map(|(name, mib)| format!("{name:32}4    {}", mib * MIB));
        host.write("spl/kstat/zfs/arcstats", &format!("name type data\n{}", rows.join("\n")));
        assert_eq!(cgroups.host(host.0.path()).unwrap().used, 1024 * MIB);
    }
}

//! How much memory this process's host gives it.

use std::{fs, path::Path};

use crate::workspace::mounts;

/// The lesser of RAM and the limits on this process's cgroup and its ancestors, in bytes.
pub fn host_memory() -> u64 {
    let system = rustix::system::sysinfo();
    let ram = (system.totalram as u64).saturating_mul(system.mem_unit.into());
    cgroup_limit(Path::new("/proc/self/cgroup"), Path::new(mounts::TABLE)).map_or(ram, |limit| limit.min(ram))
}

fn cgroup_limit(memberships: &Path, mount_table: &Path) -> Option<u64> {
    let memberships = fs::read_to_string(memberships).ok()?;
    let mounts = mounts::read(mount_table).ok()?;
    let has_memory = |list: &str| list.split(',').any(|controller| controller == "memory");
    let mut limits = Vec::new();
    for line in memberships.lines() {
        let [_, controllers, group] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        for mount in &mounts {
            let file = match mount.filesystem.as_str() {
                "cgroup2" if controllers.is_empty() => "memory.max",
                "cgroup" if has_memory(controllers) && has_memory(&mount.options) => "memory.limit_in_bytes",
                _ => continue,
            };
            // In a container, the mount may show only a part of the hierarchy.
            let Ok(group) = Path::new(group).strip_prefix(&mount.root) else { continue };
            // Where there is no limit, the file is absent or says "max".
            limits.extend(group.ancestors().filter_map(|group| {
                fs::read_to_string(mount.point.join(group).join(file)).ok()?.trim().parse::<u64>().ok()
            }));
        }
    }
    limits.into_iter().min()
}

#[cfg(test)]
mod tests {
    use super::*;

    const V1: &str = "40 36 0:36 / TOP/fs rw shared:9 - cgroup cgroup rw,cpu,memory";
    const V2: &str = "46 36 0:42 / TOP/fs rw - cgroup2 cgroup2 rw";

    fn limit(memberships: &str, mounts: &str, files: &[(&str, &str)]) -> Option<u64> {
        let top = tempfile::tempdir().unwrap();
        let mounts = mounts.replace("TOP", top.path().to_str().unwrap());
        for (name, text) in [("cgroup", memberships), ("mountinfo", &mounts)].iter().chain(files) {
            let path = top.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        cgroup_limit(&top.path().join("cgroup"), &top.path().join("mountinfo"))
    }

    #[test]
    fn the_tightest_ancestor_counts_in_version_2() {
        let files = [
            ("fs/a/memory.max", "300"),
            ("fs/a/b/memory.max", "500"),
            ("fs/a/b/c:d/memory.max", "max"),
            ("fs/other/memory.max", "1"),
        ];
        assert_eq!(limit("0::/a/b/c:d", V2, &files), Some(300));
        assert_eq!(limit("0::/free", V2, &files), None);
    }

    #[test]
    fn only_the_memory_controllers_group_counts_in_version_1() {
        let files = [
            ("fs/memory.limit_in_bytes", "9223372036854771712"),
            ("fs/a/memory.limit_in_bytes", "700"),
            ("fs/a/b/memory.limit_in_bytes", "900"),
            ("fs/other/memory.limit_in_bytes", "1"),
        ];
        let memberships = "8:pids:/other\n4:cpu,memory:/a/b\n0::/other";
        assert_eq!(limit(memberships, &format!("{V1}\n{V2}"), &files), Some(700));
    }

    #[test]
    fn a_container_finds_its_limit_at_the_top_of_the_mount() {
        assert_eq!(limit("0::/", V2, &[("fs/memory.max", "200")]), Some(200));
        let partial = V1.replace(" / ", " /docker/abc ");
        assert_eq!(
            limit("4:memory:/docker/abc", &partial, &[("fs/memory.limit_in_bytes", "400")]),
            Some(400)
        );
    }

    #[test]
    fn this_host_has_some_memory_and_no_more_than_its_ram() {
        let meminfo = fs::read_to_string("/proc/meminfo").unwrap();
        let ram_kib: u64 = meminfo.split_whitespace().nth(1).unwrap().parse().unwrap();
        assert!((1 << 20..=ram_kib << 10).contains(&host_memory()));
    }
}

//! A file system that a test can fill.

use std::{
    fs::{self, File},
    io,
    path::PathBuf,
    process::Command,
};

use super::{Berth, Finished, Process, docker};

/// A tmpfs on an installation's home. Dropping it unmounts it.
pub struct SmallDisk {
    path: PathBuf,
    /// For a user who may mount only through a container.
    image: Option<String>,
}

impl SmallDisk {
    /// It has room for the daemon's copy of the binary, and a little more.
    pub fn under(berth: &Berth) -> Self {
        fs::create_dir_all(&berth.home).unwrap();
        let user = rustix::process::geteuid();
        let disk = Self { path: berth.home.clone(), image: (!user.is_root()).then(|| berth.busybox_image()) };
        let size = fs::metadata(&berth.binary).unwrap().len() + (16 << 20);
        let options = format!("size={size},mode=755,uid={}", user.as_raw());
        let mounted = disk.as_root(&["mount", "-t", "tmpfs", "-o", &options, "tmpfs"]);
        assert_eq!(mounted.code, 0, "this test needs root, or a Docker that can share a mount: {mounted}");
        disk
    }

    pub fn fill(&self) {
        let full = io::copy(&mut io::repeat(0), &mut File::create(self.path.join("filler")).unwrap());
        assert_eq!(full.unwrap_err().kind(), io::ErrorKind::StorageFull);
    }

    pub fn make_room(&self) {
        fs::remove_file(self.path.join("filler")).unwrap();
    }

    fn as_root(&self, command: &[&str]) -> Finished {
        let command = [command, &[self.path.to_str().unwrap()]].concat();
        let Some(image) = &self.image else {
            return Process::spawn(Command::new(command[0]).args(&command[1..])).finish();
        };
        let volume = format!("{0}:{0}:rshared", self.path.parent().unwrap().display());
        let run = ["run", "--rm", "--privileged", "--network", "none", "--volume", &volume, image];
        docker::cli(&[&run[..], &command].concat())
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        // Lazily, because the daemon and its containers still use it.
        self.as_root(&["umount", "-l"]);
    }
}

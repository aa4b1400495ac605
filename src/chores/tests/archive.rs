use std::{fs, os::unix::net::UnixListener};

use berth_actors::model::User;
use rustix::process::{getegid, geteuid};

use super::Fixture;
use crate::{
    chores::{
        archive::{pack, unpack},
        hand_over::hand_over,
    },
    layout::ARCHIVE_FILE,
};

const DESCRIBE: &str = "find . -mindepth 1 ! -type s -printf '%p %y %m %U:%G %T@ %n %l\\n' | sort
    find . -type f -exec cksum {} + | sort";
const DEEP: &str = r#"name=$(printf '%0200d' 0); for level in $(seq 21); do path="$path$name/"; done; mkdir -p "from/home/$path""#;

fn with_parts() -> Fixture {
    let fixture = Fixture::empty();
    fixture
        .sh("mkdir -p archive from/home from/workspace to/home to/workspace; echo precious > from/home/file");
    fixture
}

impl Fixture {
    fn pack(&self) -> anyhow::Result<()> {
        pack(&self.root.join("from"), &self.root.join("archive"))
    }

    fn unpack(&self) -> anyhow::Result<()> {
        unpack(&self.root.join("archive"), &self.root.join("to"))
    }
}

#[test]
fn everything_but_sockets_comes_back_as_it_was() {
    let fixture = with_parts();
    fixture.sh(
        r#"cd from/workspace; mkdir -p empty locked; echo a > locked/a; chmod 555 locked; chmod 1777 empty
        echo b > ./--b; ln ./--b hard; ln -s /nowhere link; mkfifo fifo; touch -d 1999-01-01 old é
        truncate -s 8M "$(printf 'sparse\377\n%0150d' 0)"; ln -s "$(printf '\376%0150d' 0)" odd
        if [ "$(id -u)" = 0 ]; then chown -h 12:34 link hard; chmod 0 old; fi; chmod 6755 hard"#,
    );
    UnixListener::bind(fixture.root.join("from/home/socket")).unwrap();
    fixture.pack().unwrap();
    fixture.unpack().unwrap();
    assert_eq!(fixture.sh(&format!("cd to; {DESCRIBE}")), fixture.sh(&format!("cd from; {DESCRIBE}")));
    assert_eq!(fixture.sh("ls archive; find to -name 'sparse*' -printf %b"), format!("{ARCHIVE_FILE}\n0"));
    assert!(format!("{:#}", fixture.unpack().unwrap_err()).contains("not empty"));
    fixture.sh("chmod -R u+w .");
}

#[test]
fn a_damaged_archive_is_never_taken_for_whole() {
    let damages: [fn(&mut Vec<u8>); 3] =
        [|bytes| *bytes.last_mut().unwrap() ^= 1, |bytes| bytes.truncate(bytes.len() - 2), Vec::clear];
    for damage in damages {
        let fixture = with_parts();
        fixture.pack().unwrap();
        let path = fixture.root.join("archive").join(ARCHIVE_FILE);
        let mut bytes = fs::read(&path).unwrap();
        damage(&mut bytes);
        fs::write(path, bytes).unwrap();
        fixture.unpack().unwrap_err();
    }
}

#[test]
fn what_could_not_be_unpacked_is_not_packed() {
    let fixture = with_parts();
    fixture.sh(&format!("touch archive/draft; {DEEP}"));
    assert!(format!("{:#}", fixture.pack().unwrap_err()).contains("too long"));
    assert_eq!(fixture.sh("ls archive"), "");
}

#[test]
fn only_directories_are_handed_over_and_no_link_is_followed() {
    let fixture = with_parts();
    fixture.sh(&format!("ln -s ../../to from/home/link; {DEEP}"));
    let me = User { uid: geteuid().as_raw(), gid: getegid().as_raw() };
    let owner = if me.is_root() { User::UNPRIVILEGED } else { me };
    hand_over(&fixture.root.join("from"), owner).unwrap();
    assert_eq!(fixture.sh(&format!("find from -mindepth 1 -type d -uid {} | wc -l", owner.uid)), "23");
    assert_eq!(fixture.sh(&format!("find to from/home/file from/home/link ! -uid {}", me.uid)), "");
}

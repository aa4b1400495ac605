//! The kernel's table of mounts.

use std::{
    ffi::OsString,
    fs, io,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

pub const TABLE: &str = "/proc/self/mountinfo";

#[derive(Debug, PartialEq)]
pub struct Mount {
    /// The directory of the filesystem that is shown.
    pub root: PathBuf,
    /// Where it is shown.
    pub point: PathBuf,
    pub filesystem: String,
    pub options: String,
}

pub fn read(table: &Path) -> io::Result<Vec<Mount>> {
    Ok(fs::read(table)?.split(|&byte| byte == b'\n').filter_map(parse).collect())
}

fn parse(line: &[u8]) -> Option<Mount> {
    let mut fields = line.split(|&byte| byte == b' ');
    let (root, point) = (unescape(fields.nth(3)?), unescape(fields.next()?));
    let mut fields = fields.skip_while(|&field| field != b"-").map(String::from_utf8_lossy);
    Some(Mount { root, point, filesystem: fields.nth(1)?.into(), options: fields.nth(1)?.into() })
}

/// The kernel writes white space and backslashes as three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::with_capacity(field.len());
    loop {
        field = match field {
            [b'\\', high @ b'0'..=b'3', middle @ b'0'..=b'7', low @ b'0'..=b'7', rest @ ..] => {
                path.push((high - b'0') << 6 | (middle - b'0') << 3 | (low - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                path.push(*byte);
                rest
            }
            [] => return OsString::from_vec(path).into(),
        };
    }
}

//! The stated limits, and the size of a container.

use crate::model::{Code, Result};

pub const MIB: u64 = 1 << 20;

pub const PROMPT_BYTES: usize = 8 << 20;
pub const KEY_BYTES: usize = 256;
pub const EVENT_BYTES: usize = 16 << 20;
pub const QUEUED_PROMPTS: usize = 50;
pub const UNACKNOWLEDGED_SPOOL_BYTES: u64 = 256 * MIB;
pub const TRANSCRIPT_BYTES: u64 = 1024 * MIB;
pub const LIVE_SESSIONS: usize = 1000;
/// Of each kind.
pub const STANDBYS: usize = 64;
/// How many of the last used repositories have standbys.
pub const WARM_REPOS: usize = 32;
/// Unless the config says otherwise.
pub const PINNED_SESSIONS: usize = 8;
/// Of each stream, in the reply to an `exec` message. `berth exec` streams, and has no limit.
pub const EXEC_REPLY_BYTES: usize = 16 << 20;
/// Of one session, each with a name.
pub const TERMINALS: usize = 32;
pub const SUBMODULES: usize = 1000;
/// Of one session.
pub const PREVIEWS: usize = 100;
pub const SUBMODULE_DEPTH: usize = 10;
/// Of a local repository that a caller lends to the daemon.
pub const UPLOAD_BYTES: u64 = 16 << 30;
pub const CONTAINER_PIDS: i64 = 8192;
/// The least that Docker gives a container.
pub const LEAST_MEMORY: u64 = 6 * MIB;

/// Checks a key that a client chose to make its request safe to repeat.
pub fn check_key(key: &str) -> Result<()> {
    if (1..=KEY_BYTES).contains(&key.len()) {
        return Ok(());
    }
    Err(Code::InvalidRequest.error(format_args!("a key must be 1 to {KEY_BYTES} bytes long")))
}

pub fn check_pool_size(size: usize) -> Result<usize> {
    if size <= STANDBYS {
        return Ok(size);
    }
    Err(Code::InvalidRequest.error(format_args!("the pool keeps at most {STANDBYS} standbys of a kind")))
}

pub fn random_key() -> String {
    format!("{:016x}", fastrand::u64(..))
}

/// A container's memory when nobody has set it, on a host that has `host` bytes for Berth.
pub fn container_memory(host: u64) -> u64 {
    let host = host / MIB;
    let usable = host.saturating_sub(2048.max(host / 10));
    1536.max(usable.min((usable / 2).clamp(4096, 49152))) * MIB
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn container_memory_follows_the_host() {
        for (host_gib, mib) in [(1, 1536), (4, 2048), (8, 4096), (16, 7168), (96, 44237), (512, 49152)] {
            assert_eq!(container_memory(host_gib * 1024 * MIB) / MIB, mib, "{host_gib} GiB");
        }
    }
}

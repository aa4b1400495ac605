//! The end of a terminal's output. An offset counts from its very first byte.

use std::collections::VecDeque;

use crate::wire::escapes::{self, Modes};

pub const BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Scrollback {
    kept: VecDeque<u8>,
    start: u64,
    /// As they were at `start`.
    modes: Modes,
}

impl Scrollback {
    pub fn end(&self) -> u64 {
        self.start + self.kept.len() as u64
    }

    pub fn has(&self, offset: u64) -> bool {
        (self.start..=self.end()).contains(&offset)
    }

    /// Takes no more than [`BYTES`] at once.
    pub fn push(&mut self, output: &[u8]) {
        let excess = (self.kept.len() + output.len()).saturating_sub(BYTES);
        slices(&self.kept, 0, excess).into_iter().for_each(|old| self.modes.follow(old));
        self.kept.drain(..excess);
        self.start += excess as u64;
        let needed = (self.kept.len() + output.len()).next_power_of_two();
        self.kept.reserve_exact(needed - self.kept.len());
        self.kept.extend(output);
    }

    /// It must have the offset.
    pub fn read(&self, offset: u64, most: usize) -> Vec<u8> {
        let from = (offset - self.start) as usize;
        slices(&self.kept, from, self.kept.len().min(from + most)).concat()
    }

    /// What brings a fresh terminal to where the output has got.
    pub fn replay(&self) -> Vec<u8> {
        let (kept, mut modes) = (self.read(self.start, BYTES), self.modes.clone());
        // The oldest line may begin in the middle of a character or a sequence.
        let cut = memchr::memchr(b'\n', &kept).filter(|_| self.start > 0).map_or(0, |end| end + 1);
        modes.follow(&kept[..cut]);
        [modes.redo().into_bytes(), escapes::for_replay(&kept[cut..])].concat()
    }
}

fn slices(bytes: &VecDeque<u8>, from: usize, to: usize) -> [&[u8]; 2] {
    let (front, back) = bytes.as_slices();
    let seam = front.len();
    [&front[from.min(seam)..to.min(seam)], &back[from.saturating_sub(seam)..to.saturating_sub(seam)]]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_the_end_and_a_replay_restores_the_modes_from_before_that() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut scrollback, mut all) = (Scrollback::default(), b"\x1b[?1049h".to_vec());
        scrollback.push(&all);
        while all.len() < 3 * BYTES {
            let lines = format!("{}\n", all.len()).repeat(random.usize(..9000));
            scrollback.push(lines.as_bytes());
            all.extend(lines.as_bytes());
            let offset = random.usize(all.len().saturating_sub(BYTES)..=all.len());
            assert!(scrollback.read(offset as u64, 70_000) == all[offset..all.len().min(offset + 70_000)]);
        }
        assert!(!scrollback.has((all.len() - BYTES - 1) as u64) && scrollback.kept.capacity() == BYTES);
        let replay = scrollback.replay();
        let lines = replay.strip_prefix(b"\x1b[?1049h").unwrap();
        assert!(all.strip_suffix(lines).unwrap().ends_with(b"\n") && lines.len() > BYTES - 10);
    }
}

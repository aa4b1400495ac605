//! Cuts a response into whole lines.

use bytes::{Bytes, BytesMut};

/// Holds back the start of a line until its end has arrived.
#[derive(Default)]
pub struct Splitter(BytesMut);

/// Whole lines that arrived together.
pub struct Lines(Bytes);

impl Splitter {
    pub fn push(&mut self, chunk: &[u8]) -> Lines {
        let whole = memchr::memrchr(b'\n', chunk).map_or(0, |last| self.0.len() + last + 1);
        self.0.extend_from_slice(chunk);
        Lines(self.0.split_to(whole).freeze())
    }
}

impl Lines {
    /// Without their newlines, and without the blank ones, which are heartbeats.
    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let mut start = 0;
        memchr::memchr_iter(b'\n', &self.0)
            .map(move |end| &self.0[std::mem::replace(&mut start, end + 1)..end])
            .filter(|line| !line.is_empty())
    }

    pub fn last(&self) -> Option<&[u8]> {
        let lines = self.0.trim_ascii_end();
        Some(&lines[memchr::memrchr(b'\n', lines).map_or(0, |end| end + 1)..]).filter(|line| !line.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_whole_however_the_chunks_fall() {
        let body = b"\none\n\n\ntwo\nthree\n\ncut";
        for size in 1..=body.len() {
            let (mut splitter, mut seen) = (Splitter::default(), Vec::new());
            for chunk in body.chunks(size) {
                let lines = splitter.push(chunk);
                assert_eq!(lines.last(), lines.iter().last());
                seen.extend(lines.iter().map(<[u8]>::to_vec));
            }
            assert_eq!(seen, [&b"one"[..], b"two", b"three"]);
        }
    }
}

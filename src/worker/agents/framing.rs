//! From an agent's bytes to text and to lines of bounded size.

use std::mem;

use berth_actors::limits::EVENT_BYTES;

/// What is kept of each string in a message that is too large.
pub const KEPT_BYTES: usize = 64 << 10;
const CUT: &[u8] = b"[cut]";

/// Turns one stream into text, keeping a character whole when two reads split it.
pub struct Text(encoding_rs::Decoder);

impl Default for Text {
    fn default() -> Self {
        Self(encoding_rs::UTF_8.new_decoder_without_bom_handling())
    }
}

impl Text {
    pub fn decode(&mut self, bytes: &[u8], is_last: bool) -> String {
        let room = self.0.max_utf8_buffer_length(bytes.len()).expect("a pipe's content is small");
        let mut text = String::with_capacity(room);
        let _ = self.0.decode_to_string(bytes, &mut text, is_last);
        if is_last {
            // A decoder that has finished panics if it is used again.
            *self = Self::default();
        }
        text
    }
}

/// Splits a stream of JSON. A line that is too large loses the ends of its long strings, so that a result
/// or a request in it is still understood. If that is not enough, it is dropped.
#[derive(Default)]
pub struct Lines {
    line: Vec<u8>,
    fit: Fit,
}

#[derive(Default)]
enum Fit {
    #[default]
    Whole,
    Cut(Cutter),
    Dropped,
}

#[derive(Debug, PartialEq)]
pub enum Frame {
    Line(Vec<u8>),
    TooLarge,
}

impl Lines {
    pub fn split(&mut self, bytes: &[u8], is_last: bool) -> Vec<Frame> {
        let mut frames = Vec::new();
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            match &mut self.fit {
                Fit::Whole => self.line.extend_from_slice(piece),
                Fit::Cut(cutter) => cutter.copy(piece, &mut self.line),
                Fit::Dropped => {}
            }
            if self.line.len() > EVENT_BYTES && matches!(self.fit, Fit::Whole) {
                frames.push(Frame::TooLarge);
                let mut cutter = Cutter::default();
                cutter.copy(&mem::take(&mut self.line), &mut self.line);
                self.fit = Fit::Cut(cutter);
            }
            if self.line.len() > EVENT_BYTES {
                *self = Self { line: Vec::new(), fit: Fit::Dropped };
            }
            if piece.ends_with(b"\n") {
                frames.push(Frame::Line(mem::take(self).line));
            }
        }
        if is_last {
            frames.push(Frame::Line(mem::take(self).line));
        }
        frames
    }
}

/// Copies JSON, without the ends of its long strings.
#[derive(Default)]
pub struct Cutter {
    /// How much of the current string was kept, if this is inside one.
    kept: Option<usize>,
    /// The bytes still to come of an escape.
    escape: u8,
    after_backslash: bool,
    cutting: bool,
}

impl Cutter {
    pub fn copy(&mut self, json: &[u8], copy: &mut Vec<u8>) {
        for &byte in json {
            match self.kept {
                None => self.kept = (byte == b'"').then_some(0),
                Some(_) if byte == b'"' && self.escape == 0 => *self = Self::default(),
                Some(kept) => {
                    if kept >= KEPT_BYTES && !self.cutting && self.is_between_characters(copy, byte) {
                        self.cutting = true;
                        copy.extend_from_slice(CUT);
                    }
                    self.kept = Some(kept + usize::from(!self.cutting));
                    (self.escape, self.after_backslash) = match (self.escape, byte) {
                        (0, b'\\') => (1, true),
                        (_, b'u') if self.after_backslash => (4, false),
                        (left, _) => (left.saturating_sub(1), false),
                    };
                }
            }
            if !self.cutting {
                copy.push(byte);
            }
        }
    }

    fn is_between_characters(&self, before: &[u8], next: u8) -> bool {
        let in_surrogate_pair =
            matches!(before, [.., b'\\', b'u', b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', _, _]);
        self.escape == 0 && next & 0xc0 != 0x80 && !in_surrogate_pair
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn a_cut_never_splits_a_character_or_an_escape() {
        for filler in ["é", r"\\", r#"\""#, r"\u0000", r"\ud83d\ude00"] {
            for shift in 0..12 {
                let long = "x".repeat(KEPT_BYTES - shift) + &filler.repeat(20);
                let mut copy = Vec::new();
                Cutter::default().copy(format!(r#"{{"a":"{long}","b":"whole"}}"#).as_bytes(), &mut copy);
                let cut: Value = serde_json::from_slice(&copy).unwrap();
                assert!(cut["a"].as_str().unwrap().ends_with("[cut]") && cut["b"] == "whole");
            }
        }
    }

    #[test]
    fn a_line_that_no_cut_can_fit_is_drained_and_the_next_is_whole() {
        let mut lines = Lines::default();
        let chunk = vec![b'x'; EVENT_BYTES / 2 + 1];
        let mut frames: Vec<_> = (0..3).flat_map(|_| lines.split(&chunk, false)).collect();
        frames.extend(lines.split(b"x\n{", false));
        frames.extend(lines.split(b"}", true));
        assert_eq!(frames, [Frame::TooLarge, Frame::Line(Vec::new()), Frame::Line(b"{}".into())]);
    }
}

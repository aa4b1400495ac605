//! The little that Berth knows of escape sequences: which ones leave a terminal in another mode, and which
//! must not be sent twice.

use std::collections::BTreeMap;

const ESC: u8 = 0x1b;
const BEL: u8 = 0x07;
/// No sequence that sets a mode is longer.
const SEQUENCE_BYTES: usize = 64;
/// The alternate screen, cursor keys, the mouse, focus reports, bracketed paste and synchronised output.
const USUALLY_OFF: [&str; 13] =
    ["47", "1047", "1049", "1", "9", "1000", "1002", "1003", "1004", "1006", "1015", "2004", "2026"];
/// Wrapping and the cursor.
const USUALLY_ON: [&str; 2] = ["7", "25"];

/// How a stream of output has left a terminal.
#[derive(Clone, Default)]
pub struct Modes {
    /// The sequence that set each, by the sequence that undoes it.
    changed: BTreeMap<String, String>,
    unfinished: Vec<u8>,
}

impl Modes {
    pub fn follow(&mut self, mut output: &[u8]) {
        loop {
            if self.unfinished.is_empty() {
                let Some(start) = memchr::memchr(ESC, output) else { return };
                output = &output[start..];
            }
            let Some((&byte, rest)) = output.split_first() else { return };
            output = rest;
            if byte == ESC {
                self.unfinished.clear();
            }
            self.unfinished.push(byte);
            let is_whole = match self.unfinished[..] {
                [ESC] | [ESC, b'['] => false,
                [ESC, b'[', ..] => is_final(byte),
                _ => true,
            };
            if is_whole || self.unfinished.len() > SEQUENCE_BYTES {
                let mut sequence = std::mem::take(&mut self.unfinished);
                // Most are colours.
                if !matches!(sequence[..], [ESC, b'[', b'0'..=b'9' | b'm', .., b'm'])
                    && let Ok(text) = str::from_utf8(&sequence[1..])
                {
                    self.apply(text);
                }
                sequence.clear();
                self.unfinished = sequence;
            }
        }
    }

    fn apply(&mut self, sequence: &str) {
        let between = |start, end| sequence.strip_prefix(start)?.strip_suffix(end);
        match sequence {
            "c" => self.changed.clear(),
            "=" | ">" => self.set("\x1b>", sequence, sequence == "="),
            "[>4m" | "[>4;m" | "[>4;0m" | "[>4;1m" | "[>4;2m" => {
                self.set("\x1b[>4m", sequence, sequence.ends_with(";1m") || sequence.ends_with(";2m"))
            }
            _ if between("[>", "u").or(between("[<", "u")).is_some() => {
                self.set("\x1b[<u", sequence, sequence.starts_with("[>"))
            }
            // Resetting the scrolling region moves the cursor, so that is saved around it.
            _ if between("[", "r").is_some_and(|rows| !rows.starts_with('?')) => {
                self.set("\x1b7\x1b[r\x1b8", sequence, sequence != "[r")
            }
            _ => {
                let Some(numbers) = between("[?", "h").or(between("[?", "l")) else { return };
                let is_on = sequence.ends_with('h');
                for number in numbers.split(';') {
                    let (on, off) = (format!("[?{number}h"), format!("[?{number}l"));
                    if USUALLY_OFF.contains(&number) {
                        self.set(&format!("\x1b{off}"), &on, is_on);
                    } else if USUALLY_ON.contains(&number) {
                        self.set(&format!("\x1b{on}"), &off, !is_on);
                    }
                }
            }
        }
    }

    fn set(&mut self, undo: &str, sequence: &str, is_changed: bool) {
        if is_changed {
            self.changed.insert(undo.into(), format!("\x1b{sequence}"));
        } else {
            self.changed.remove(undo);
        }
    }

    /// Puts a fresh terminal in these modes.
    pub fn redo(&self) -> String {
        self.changed.values().rev().map(String::as_str).collect()
    }

    pub fn undo(&self) -> String {
        self.changed.keys().map(String::as_str).collect()
    }
}

fn is_final(byte: u8) -> bool {
    (0x40..=0x7e).contains(&byte)
}

/// Old output, fit to be shown again. A terminal's answers to old questions would arrive as typing, and a bell or
/// a write to the clipboard would happen twice.
pub fn for_replay(mut output: &[u8]) -> Vec<u8> {
    let mut kept = Vec::with_capacity(output.len());
    while let Some(start) = memchr::memchr2(ESC, BEL, output) {
        kept.extend_from_slice(&output[..start]);
        output = &output[start..];
        let length = match output {
            [BEL, ..] => Some(1),
            [ESC, b'[', rest @ ..] => rest.iter().position(|&byte| is_final(byte)).map(|end| end + 3),
            [ESC, b']' | b'P' | b'_', rest @ ..] => memchr::memchr2(ESC, BEL, rest)
                .map(|end| end + if rest[end..].starts_with(b"\x1b\\") { 4 } else { 3 }),
            _ => Some(1),
        };
        // What follows in the stream completes it.
        let Some(length) = length else { break };
        let sequence;
        (sequence, output) = output.split_at(length);
        if !has_side_effect(sequence) {
            kept.extend_from_slice(sequence);
        }
    }
    kept.extend_from_slice(output);
    kept
}

fn has_side_effect(sequence: &[u8]) -> bool {
    match sequence {
        [BEL] | [ESC, b'P' | b'_', ..] => true,
        // Only links are part of the text.
        [ESC, b']', body @ ..] => !body.starts_with(b"8;"),
        [ESC, b'[', body @ ..] => matches!(
            body,
            [.., b'c' | b'n' | b't'] | [.., b'$', b'p'] | [b'>', .., b'q'] | [b'?', .., b'u' | b'm']
        ),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_modes_that_were_left_changed_are_undone_wherever_the_output_is_cut() {
        let output =
            b"a\x1b[?1049;1000h\x1b[1;31m\x1b=\x1b[?25l\x1b[>4;2m\x1b[?1000lb\x1b[?77h\x1b[>4;m\x1b[";
        for length in 1..output.len() {
            let mut modes = Modes::default();
            output.chunks(length).for_each(|piece| modes.follow(piece));
            assert_eq!(modes.undo(), "\x1b>\x1b[?1049l\x1b[?25h");
            assert_eq!(modes.redo(), "\x1b[?25l\x1b[?1049h\x1b=");
        }
    }

    #[test]
    fn fuzzed_output_leaves_bounded_modes_that_can_be_undone() {
        let corpus =
            ["a\x1b[?1049;1000h\x1b=\x1b[?25l\x1b[2;9r\x1b[>1u\x1b[>4;2m\x1b]52;c;eA==\x1b\\\x1b[6n\x07"];
        for case in crate::fuzz::cases(&corpus, &["\x1b", "\x1b[", "\x1b]", "\x1bP", "\x07", "\x1bc"], 2000) {
            assert!(for_replay(&case).len() <= case.len());
            let (mut whole, mut pieces) = (Modes::default(), Modes::default());
            whole.follow(&case);
            case.chunks(3).for_each(|piece| pieces.follow(piece));
            assert!(whole.changed == pieces.changed && whole.redo().len() < 1000);
            pieces.follow(whole.undo().as_bytes());
            assert_eq!(pieces.undo(), "");
        }
    }

    #[test]
    fn a_replay_asks_the_terminal_nothing() {
        let output = b"a\x1b[6n\x1b[>c\x1b]11;?\x07b\x07\x1bP+q54\x1b\\\x1b[?12$p\x1b]52;c;eA==\x1b\\\x1b[1mc\x1b7\x1b[3";
        assert_eq!(for_replay(output), b"ab\x1b[1mc\x1b7\x1b[3");
    }
}

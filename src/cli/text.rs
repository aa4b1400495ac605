//! Keeps the text of users and agents from acting on a terminal.

use std::fmt::Write;

use berth_actors::model::FinishedTurn;

/// Spells out control characters, and those that would break or reorder the line.
pub fn one_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for letter in text.chars() {
        if letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            line.extend(letter.escape_default());
        } else {
            line.push(letter);
        }
    }
    line
}

pub fn json_line(json: &str) -> Vec<u8> {
    let mut line = Vec::with_capacity(json.len() + 1);
    push_json_line(&mut line, json.as_bytes());
    line
}

/// Appends the JSON and a newline. DEL and the C1 controls, which JSON allows bare, are escaped.
pub fn push_json_line(out: &mut Vec<u8>, json: &[u8]) {
    let mut copied = 0;
    for at in memchr::memchr2_iter(0x7f, 0xc2, json) {
        let (control, length) = match json[at..] {
            [0x7f, ..] => (0x7f, 1),
            [0xc2, control @ 0x80..=0x9f, ..] => (control, 2),
            _ => continue,
        };
        out.extend_from_slice(&json[copied..at]);
        out.extend_from_slice(format!("\\u{control:04x}").as_bytes());
        copied = at + length;
    }
    out.extend_from_slice(&json[copied..]);
    out.push(b'\n');
}

/// Removes escape sequences, even those split between pieces, and every control but tab, CR and LF.
#[derive(Default)]
pub struct Stripper(State);

#[derive(Default, Clone, Copy)]
enum State {
    #[default]
    Text,
    Escape,
    /// After `ESC [`.
    Parameters,
    /// After `ESC ]` and its like. A newline ends it too, so that an open one can't hide all that follows.
    Payload,
}

impl Stripper {
    pub fn strip(&mut self, piece: &str) -> String {
        let mut plain = String::with_capacity(piece.len());
        for letter in piece.chars() {
            self.0 = match (self.0, letter) {
                (_, '\x1b') => State::Escape,
                (State::Escape, '[') => State::Parameters,
                (State::Escape, ']' | 'P' | 'X' | '^' | '_') => State::Payload,
                (State::Escape, ' '..='/') | (State::Parameters, ' '..='?') => self.0,
                (State::Escape | State::Parameters, '0'..='~') | (State::Payload, '\x07' | '\u{9c}') => {
                    State::Text
                }
                (State::Payload, _) if letter != '\n' => State::Payload,
                _ => {
                    if !letter.is_control() || matches!(letter, '\n' | '\t' | '\r') {
                        plain.push(letter);
                    }
                    State::Text
                }
            };
        }
        plain
    }
}

/// The name by which a variant goes in JSON.
pub fn word(variant: impl serde::Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().into()
}

/// How a turn ended, such as "turn 2 failed with exit code 7".
pub fn ending(turn: FinishedTurn, reason: Option<&str>) -> String {
    let mut ending = format!("turn {} {}", turn.turn, word(turn.outcome));
    if let Some(code) = turn.exit_code.filter(|&code| code != 0) {
        let _ = write!(ending, " with exit code {code}");
    }
    if let Some(reason) = reason {
        let _ = write!(ending, ": {reason}");
    }
    ending
}

pub fn install_ending(install: &berth_actors::model::FinishedInstall) -> String {
    let reason = install.reason.as_ref().map(|reason| format!(": {reason}"));
    format!("install {}{}", word(install.outcome), reason.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    const STYLED: &str =
        "\x1b[1;31mré\x1b[0md\x1b]0;title\x07 \x1b]8;;x\x1b\\a\x1b(Bb\x1bc\u{9b}\x08\x7f\tc\r\n";

    #[test]
    fn sequences_are_stripped_wherever_they_are_split() {
        for (at, _) in STYLED.char_indices() {
            let mut stripper = Stripper::default();
            assert_eq!(stripper.strip(&STYLED[..at]) + &stripper.strip(&STYLED[at..]), "réd ab\tc\r\n");
        }
    }

    #[test]
    fn an_open_sequence_hides_one_line_at_most() {
        assert_eq!(Stripper::default().strip("a\x1b]0;open\nb\x1b[\nc"), "a\nb\nc");
    }

    #[test]
    fn no_control_gets_through_and_json_keeps_its_meaning() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let letter = |_| if random.u8(..) < 40 { '\x1b' } else { random.char('\0'..='\u{c3}') };
            let text: String = (0..40).map(letter).collect();
            assert!(!one_line(&text).contains(char::is_control));
            let plain = Stripper::default().strip(&text);
            assert!(!plain.replace(['\n', '\t', '\r'], "").contains(char::is_control));
            let json = String::from_utf8(json_line(&serde_json::to_string(&text).unwrap())).unwrap();
            assert!(!json.strip_suffix('\n').unwrap().contains(char::is_control));
            assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
        }
    }

    #[test]
    fn one_line_spells_out_what_it_replaces() {
        assert_eq!(one_line("é\n\x1b[2J\u{202e}\"q\""), r#"é\n\u{1b}[2J\u{202e}"q""#);
    }
}

//! The keys that detach, written as Docker's are.

use std::str::FromStr;

#[derive(Clone, Default)]
pub struct DetachKeys {
    /// Each key as the ways in which a terminal may send it.
    keys: Vec<Vec<Vec<u8>>>,
    matched: usize,
    held: Vec<u8>,
}

impl FromStr for DetachKeys {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let key = |name: &str| match (
            name.to_ascii_lowercase().strip_prefix("ctrl-").map(str::as_bytes),
            name.as_bytes(),
        ) {
            // A program may have asked for xterm's or kitty's way of sending control keys.
            (Some(&[key @ (b'a'..=b'z' | b'@' | b'['..=b'_')]), _) => Ok(vec![
                vec![key & 0x1f],
                format!("\x1b[27;5;{key}~").into(),
                format!("\x1b[{key};5u").into(),
            ]),
            (None, &[key]) => Ok(vec![vec![key]]),
            _ => Err("give keys such as ctrl-a,d"),
        };
        Ok(Self { keys: text.split(',').map(key).collect::<Result<_, _>>()?, ..Self::default() })
    }
}

impl DetachKeys {
    /// Passes on what is meant for the program, and tells whether the whole sequence came.
    pub fn filter(&mut self, mut typed: &[u8], passed: &mut Vec<u8>) -> bool {
        while let Some(&first) = typed.first() {
            let ways = self.keys.get(self.matched).map_or(&[][..], Vec::as_slice);
            if let Some(key) = ways.iter().find(|key| typed.starts_with(key)) {
                self.held.extend(key);
                typed = &typed[key.len()..];
                self.matched += 1;
                if self.matched == self.keys.len() {
                    return true;
                }
            } else if std::mem::take(&mut self.matched) > 0 {
                passed.append(&mut self.held);
            } else {
                passed.push(first);
                typed = &typed[1..];
            }
        }
        false
    }

    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// Lets the program have the keys so far. The rest of the sequence still detaches.
    pub fn release(&mut self, passed: &mut Vec<u8>) {
        passed.append(&mut self.held);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_sequence_detaches_and_every_other_key_gets_through() {
        let typing = |pieces: &[&str]| {
            let (mut keys, mut passed) = ("ctrl-p,ctrl-q".parse::<DetachKeys>().unwrap(), Vec::new());
            let detached = pieces.iter().any(|piece| keys.filter(piece.as_bytes(), &mut passed));
            (String::from_utf8(passed).unwrap(), detached)
        };
        assert_eq!(typing(&["a\x10", "b\x11"]), ("a\x10b\x11".into(), false));
        assert_eq!(typing(&["a\x10\x10", "\x11b"]), ("a\x10".into(), true));
        assert_eq!(typing(&["\x1b[27;5;112~", "\x1b[113;5u"]), (String::new(), true));
        assert!(["", "ab", "ctrl-", "ctrl-1", "a,,b"].iter().all(|keys| keys.parse::<DetachKeys>().is_err()));
    }
}

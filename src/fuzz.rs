//! Seeded mutations of good inputs, for the tests of whatever reads untrusted bytes.
//!
//! A test takes a few fixed cases. `BERTH_FUZZ_SECONDS` makes each run that long on fresh ones, and
//! `BERTH_FUZZ_SEED` starts from the case that a failure named.

use std::{
    env,
    ops::{Deref, Range},
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;

const MOST_BYTES: usize = 128 << 10;
const AWKWARD: &[&str] = &[
    "",
    "\0",
    "\r",
    "\n",
    "\r\n",
    "\t",
    " ",
    "\"",
    "'",
    "\\",
    ":",
    "/",
    "..",
    "[",
    "]",
    "{",
    "}",
    "é",
    "\u{85}",
    "\u{2028}",
    "\u{feff}",
    "\u{1f600}",
    "\x1b[2J",
    "\\u0000",
    "\\u001b",
    "\\ud800",
    "null",
    "true",
    "0",
    "-1",
    "65536",
    "4294967296",
    "9223372036854775808",
    "18446744073709551615",
    "1e308",
    "1e999",
];

/// It names its seed if the test panics while holding it.
pub struct Case {
    seed: u64,
    bytes: Vec<u8>,
}

/// `words` are what this format gives a meaning to. `quick` is the number of cases in an ordinary run.
pub fn cases<'a>(
    corpus: &'a [impl AsRef<[u8]>],
    words: &'a [&'a str],
    quick: usize,
) -> impl Iterator<Item = Case> + 'a {
    let setting = |name| env::var(name).ok().map(|value| value.parse::<u64>().expect(name));
    let end = setting("BERTH_FUZZ_SECONDS").map(|seconds| Instant::now() + Duration::from_secs(seconds));
    let first = setting("BERTH_FUZZ_SEED").unwrap_or_else(|| end.map_or(0, |_| fastrand::u64(..1 << 48)));
    let corpus: Vec<&[u8]> = corpus.iter().map(AsRef::as_ref).collect();
    let goes_on = move |seed: &u64| {
        let goes_on = end.map_or(seed - first < quick as u64, |end| Instant::now() < end);
        if !goes_on {
            println!(
                "{}: {} cases from seed {first}",
                thread::current().name().unwrap_or_default(),
                seed - first
            );
        }
        goes_on
    };
    (first..).take_while(goes_on).map(move |seed| {
        let mut mutator = Mutator { rng: Rng::with_seed(seed), corpus: &corpus, words };
        let mut bytes = mutator.sample().to_vec();
        for _ in 0..=mutator.rng.u8(..).trailing_zeros() {
            mutator.mutate(&mut bytes);
            bytes.truncate(MOST_BYTES);
        }
        Case { seed, bytes }
    })
}

/// JSON that is one string deep, and that `serde_json::Value` would unfold to 5,000 levels.
pub fn json_within_strings() -> String {
    let (open, close) = ("[".repeat(125), "]".repeat(125));
    (0..40).fold("0".into(), |inner: String, _| {
        let inner = inner.replace('\\', "\\u005c").replace('"', "\\u0022");
        format!(r#"{{"$serde_json::private::RawValue":"{open}{inner}{close}"}}"#)
    })
}

/// What a message that quotes untrusted text must be.
#[track_caller]
pub fn assert_one_short_line(message: &str) {
    assert!(message.chars().count() < 1200 && !message.contains(char::is_control), "{message:?}");
}

struct Mutator<'a> {
    rng: Rng,
    corpus: &'a [&'a [u8]],
    words: &'a [&'a str],
}

impl<'a> Mutator<'a> {
    fn sample(&mut self) -> &'a [u8] {
        self.corpus[self.rng.usize(..self.corpus.len())]
    }

    /// A place, a few bytes, a word or a line. Whole words and lines tend to leave the syntax intact.
    fn span(&mut self, bytes: &[u8], kind: u8) -> Range<usize> {
        let at = self.rng.usize(..=bytes.len());
        let around = |is_edge: fn(&u8) -> bool| {
            let start = bytes[..at].iter().rposition(is_edge).map_or(0, |edge| edge + 1);
            start..bytes[at..].iter().position(is_edge).map_or(bytes.len(), |edge| at + edge)
        };
        match kind {
            0 => at..at,
            1 => at..bytes.len().min(at + self.rng.usize(1..8)),
            2 | 3 => around(|byte| !byte.is_ascii_alphanumeric() && !b"_-./".contains(byte)),
            _ => around(|byte| *byte == b'\n'),
        }
    }

    fn mutate(&mut self, bytes: &mut Vec<u8>) {
        let kind = self.rng.u8(..5);
        let span = self.span(bytes, kind);
        let replacement = match self.rng.u8(..16) {
            0 => return bytes.truncate(span.start),
            1 | 2 => span.clone().map(|_| self.rng.u8(..)).collect(),
            3 => bytes[span.start..span.end.min(span.start + 64)].repeat(1 << self.rng.u8(1..12)),
            4..7 => AWKWARD[self.rng.usize(..AWKWARD.len())].into(),
            7..11 => self.rng.choice(self.words).map(|word| word.as_bytes().into()).unwrap_or_default(),
            _ => {
                let other = self.sample();
                other[self.span(other, kind)].into()
            }
        };
        bytes.splice(span, replacement);
    }
}

impl Deref for Case {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Case {
    fn drop(&mut self) {
        if thread::panicking() {
            let start = &self.bytes[..self.bytes.len().min(4096)];
            eprintln!("BERTH_FUZZ_SEED={} begins with this case: {}", self.seed, start.escape_ascii());
        }
    }
}

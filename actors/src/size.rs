//! A number of bytes, as people write and read it. Every unit is binary, as in Docker.

use std::{fmt, str::FromStr};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bytes = parse_size::Config::new().with_binary().parse_size(text.trim()).ok();
        // Docker's sizes are signed.
        (bytes.filter(|&bytes| i64::try_from(bytes).is_ok()).map(Self))
            .ok_or("this is not a size; write it like \"512m\", \"4g\" or \"1.5GiB\"")
    }
}

impl fmt::Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
        match units.into_iter().find(|(shift, _)| self.0 >> shift > 0) {
            Some((shift, unit)) => write!(formatter, "{:.1} {unit}", self.0 as f64 / (1u64 << shift) as f64),
            None => write!(formatter, "{} B", self.0),
        }
    }
}

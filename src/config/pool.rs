//! How many standbys to keep.

use std::env;

use berth_actors::{
    limits,
    model::{Code, Result},
};
use toml::de::DeValue;

use super::reader::{Parsed, Value};

fn parse(digits: &str) -> Result<usize> {
    let size =
        digits.parse().map_err(|_| Code::InvalidRequest.error("give a number of standbys, like 0 or 2"))?;
    limits::check_pool_size(size)
}

pub fn size(value: &Value) -> Parsed<usize> {
    match value.raw() {
        DeValue::Integer(number) => parse(&number.to_string()).map_err(|error| value.problem(error)),
        _ => Err(value.expected("a number of standbys, like 0 or 2")),
    }
}

/// For a profile that sets none.
pub fn default_warm() -> Result<usize> {
    let Some(given) = env::var_os("BERTH_WARM").filter(|given| !given.is_empty()) else { return Ok(1) };
    parse(&given.to_string_lossy())
        .map_err(|error| Code::InvalidConfig.error(format_args!("BERTH_WARM: {error}")))
}

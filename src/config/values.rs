//! The kinds of value that keys take.

use std::{
    env,
    path::{Component, Path, PathBuf},
    time::Duration,
};

use berth_actors::{limits::LEAST_MEMORY, model::Name, size::Size, suggest::hint};
use toml::de::DeValue;

use super::reader::{Parsed, Value};

/// In bytes.
pub fn size(value: &Value) -> Parsed<u64> {
    let text = match value.raw() {
        DeValue::Integer(number) => u64::from_str_radix(number.as_str(), number.radix())
            .map(|bytes| bytes.to_string())
            .unwrap_or_default(),
        DeValue::String(text) => text.to_string(),
        _ => return Err(value.expected("a size like \"4g\"")),
    };
    text.parse().map(|Size(bytes)| bytes).map_err(|why| value.problem(why))
}

pub fn memory(value: &Value) -> Parsed<u64> {
    match size(value)? {
        bytes @ ..LEAST_MEMORY => Err(value.problem(format_args!(
            "{bytes} bytes is below Docker's minimum of 6 MiB; give more, with a unit, like \"512m\""
        ))),
        bytes => Ok(bytes),
    }
}

pub fn duration(value: &Value) -> Parsed<Duration> {
    let DeValue::String(text) = value.raw() else {
        return Err(value.expected("a duration with a unit, like \"90s\""));
    };
    // "M" would be months, which nobody means.
    let duration =
        humantime::parse_duration(&text.trim().to_lowercase()).ok().filter(|duration| !duration.is_zero());
    duration
        .ok_or_else(|| value.problem("this is not a duration; write it like \"90s\", \"1h30m\" or \"7d\""))
}

pub fn count(value: &Value) -> Parsed<usize> {
    let DeValue::Integer(number) = value.raw() else { return Err(value.expected("a whole number")) };
    usize::from_str_radix(number.as_str(), number.radix())
        .map_err(|_| value.problem("this must be 0 or more"))
}

pub fn at_least_one(value: &Value) -> Parsed<usize> {
    let DeValue::Integer(number) = value.raw() else { return Err(value.expected("a whole number")) };
    let number = usize::from_str_radix(number.as_str(), number.radix()).ok().filter(|&number| number > 0);
    number.ok_or_else(|| value.problem("this must be 1 or more; for no limit, remove it"))
}

pub fn dollars(value: &Value) -> Parsed<f64> {
    let digits = match value.raw() {
        DeValue::Integer(number) => number.as_str(),
        DeValue::Float(number) => number.as_str(),
        DeValue::String(text) => text.trim().trim_start_matches('$'),
        _ => return Err(value.expected("a number of US dollars")),
    };
    let dollars = digits.parse().ok().filter(|dollars: &f64| dollars.is_finite() && *dollars > 0.0);
    dollars.ok_or_else(|| value.problem("this is not a cost; give US dollars above zero, like 5 or 0.50"))
}

pub fn one_of<T: Copy>(value: &Value, what: &str, choices: &[(&str, T)]) -> Parsed<T> {
    let given = value.text()?;
    choices.iter().find(|(name, _)| *name == given).map(|(_, choice)| *choice).ok_or_else(|| {
        value.problem(format_args!(
            "there is no {what} {given:?}; {}",
            hint(&given, choices.iter().map(|(name, _)| name))
        ))
    })
}

pub fn image(value: &Value) -> Parsed<String> {
    let image = value.text()?;
    let last_part =
        image.rsplit('/').next().and_then(|part| part.split([':', '@']).next()).unwrap_or_default();
    let plausible = image.bytes().all(|byte| byte.is_ascii_graphic())
        && last_part.ends_with(|last: char| last.is_ascii_alphanumeric())
        && !last_part.contains(char::is_uppercase);
    if !plausible {
        return Err(
            value.problem(format_args!("{image:?} is not an image; use \"host\" or one like \"debian:13\""))
        );
    }
    Ok(image)
}

pub fn host_path(value: &Value) -> Parsed<PathBuf> {
    let text = value.text()?;
    let path = match Path::new(&text).strip_prefix("~") {
        Ok(rest) => env::home_dir()
            .ok_or_else(|| value.problem("there is no home for \"~\"; set HOME or write the path in full"))?
            .join(rest),
        Err(_) => PathBuf::from(&text),
    };
    if !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
        return Err(
            value.problem(format_args!("{text:?} must start with \"/\" or \"~/\" and have no \"..\""))
        );
    }
    if path.parent().is_none() {
        return Err(value.problem("the whole filesystem can't be mounted; name a directory in it"));
    }
    Ok(path.components().collect())
}

pub fn command(value: &Value) -> Parsed<Vec<String>> {
    let command = value.list(Value::text)?;
    if command.first().is_none_or(|program| program.trim().is_empty()) {
        return Err(value.problem("it names no program; write it like [\"program\", \"argument\"]"));
    }
    Ok(command)
}

pub fn shell_commands(value: &Value) -> Parsed<Vec<String>> {
    value.list(Value::text)
}

pub fn name(name: &str) -> Result<(), String> {
    name.parse::<Name>().map(drop).map_err(|error| error.message)
}

pub fn variable_name(name: &str) -> Result<(), String> {
    if name.is_empty() || name.contains(['=', '\0']) {
        return Err("a variable's name can't be empty or hold \"=\"; write NAME = \"value\"".into());
    }
    Ok(())
}

/// It never quotes the text, which may be the secret itself.
pub fn secret_name(value: &Value) -> Parsed<String> {
    let name = value.text()?;
    if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
        return Err(value.problem("list the names of variables, like [\"MY_API_KEY\"], not their values"));
    }
    Ok(name)
}

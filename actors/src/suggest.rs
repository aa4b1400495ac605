//! Errors for a name that isn't one of a known few.

use crate::model::{Code, Error};

/// The end of such an error: the nearest name if it looks like a typo, or else all of them.
pub fn hint<S: AsRef<str>>(given: &str, known: impl IntoIterator<Item = S>) -> String {
    let known: Vec<S> = known.into_iter().collect();
    let known: Vec<&str> = known.iter().map(AsRef::as_ref).collect();
    let nearest = known.iter().map(|name| (strsim::damerau_levenshtein(given, name), name)).min();
    match nearest {
        Some((distance, name)) if distance <= 2 && distance < name.len() => format!("did you mean {name:?}?"),
        _ => format!("use one of: {}", known.join(", ")),
    }
}

pub fn unknown<S: AsRef<str>>(what: &str, given: &str, known: impl IntoIterator<Item = S>) -> Error {
    let given: String = given.chars().take(80).collect();
    Code::InvalidRequest.error(format_args!("there is no {what} {given:?}; {}", hint(&given, known)))
}

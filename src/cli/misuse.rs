//! Reports a command line that doesn't parse, in the same form as any other error.

use std::ffi::OsString;

use berth_actors::model::Code;
use clap::{CommandFactory, error::ErrorKind};

use super::{Cli, console::Console, exit};

/// Prints the help, the version or the mistake, and gives the exit code.
pub fn report(error: &clap::Error, arguments: &[OsString]) -> u8 {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        let _ = error.print();
        return if error.use_stderr() { exit::MISUSE } else { exit::SUCCESS };
    }
    let json = arguments.iter().take_while(|&argument| argument != "--").any(|argument| argument == "--json");
    let subcommand = subcommand(arguments).filter(|name| Cli::command().find_subcommand(name).is_some());
    Console { json }.error(&Code::InvalidRequest.error(one_line(error, subcommand)));
    exit::of_own_failure(subcommand, exit::MISUSE)
}

/// No option that may come before the subcommand takes a value.
pub fn subcommand(arguments: &[OsString]) -> Option<&str> {
    arguments.iter().skip(1).filter_map(|argument| argument.to_str()).find(|word| !word.starts_with('-'))
}

fn one_line(error: &clap::Error, subcommand: Option<&str>) -> String {
    let text = error.to_string();
    let mut parts: Vec<_> = text
        .trim_start_matches("error: ")
        .split("\n\n")
        .take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more information"))
        .map(|part| part.split_whitespace().collect::<Vec<_>>().join(" "))
        .map(|part| part.trim_start_matches("tip: ").replace(" tip: ", "; "))
        .collect();
    if error.kind() == ErrorKind::MissingSubcommand {
        parts = vec!["name a command".into()];
    }
    parts.push(subcommand.map_or("see `berth --help`".into(), |name| format!("see `berth {name} --help`")));
    parts.join("; ")
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[test]
    fn a_mistake_is_one_line_with_its_hint() {
        let error = Cli::try_parse_from(["berth", "rm", "--discrad", "s"]).err().unwrap();
        let line = one_line(&error, Some("rm"));
        assert!(line.starts_with("unexpected argument '--discrad'"), "{line}");
        assert!(line.contains("'--discard'") && line.ends_with("see `berth rm --help`"), "{line}");
        assert!(!line.contains('\n') && !line.contains("Usage"), "{line}");
    }
}

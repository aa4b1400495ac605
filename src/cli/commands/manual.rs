//! Commands that describe the command line itself.

use std::io::{self, Write};

use berth_actors::model::{Code, Result};
use clap::{Args, CommandFactory};
use clap_complete::{Shell, env::Shells};
use clap_mangen::Man;

use crate::cli::{Cli, completion, console::Console, exit};

/// Print a shell's completion script
///
/// It completes commands and options, and while a daemon runs, sessions, actors and their messages.
#[derive(Args)]
#[command(after_help = "Examples:
  source <(berth completions bash)
  berth completions fish > ~/.config/fish/completions/berth.fish")]
pub struct Completions {
    /// The shell that will load it
    shell: Shell,
}

impl Completions {
    pub fn run(self, console: Console) -> Result<u8> {
        let mut script = Vec::new();
        let (shells, name) = (Shells::builtins(), self.shell.to_string());
        let shell = shells
            .completer(&name)
            .ok_or_else(|| Code::InvalidRequest.error(format_args!("there are no completions for {name}")))?;
        shell
            .write_registration(completion::VARIABLE, "berth", "berth", "berth", &mut script)
            .map_err(|error| Code::Internal.error(error))?;
        console.print(script)?;
        Ok(exit::SUCCESS)
    }
}

/// Print the HTTP API's OpenAPI document
#[derive(Args)]
#[command(after_help = "Example:
  berth openapi > berth.json")]
pub struct Openapi {}

impl Openapi {
    pub fn run(self, console: Console) -> Result<u8> {
        console.print(format!("{:#}\n", crate::api::openapi::document()))?;
        Ok(exit::SUCCESS)
    }
}

pub fn man(console: Console) -> Result<u8> {
    console.print(page().map_err(|error| Code::Internal.error(error))?)?;
    Ok(exit::SUCCESS)
}

/// One page, with a section for each command.
fn page() -> io::Result<String> {
    let mut root = Cli::command().disable_help_subcommand(true);
    root.build();
    let (man, mut page) = (Man::new(root.clone()), Vec::new());
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    writeln!(page, ".SH DESCRIPTION")?;
    render_examples(&root, &mut page)?;
    man.render_options_section(&mut page)?;
    writeln!(page, ".SH COMMANDS")?;
    for command in root.get_subcommands().filter(|command| !command.is_hide_set()) {
        let is_common = |arg: &clap::Arg| arg.is_global_set() || arg.get_id() == "help";
        let man =
            Man::new(command.clone().mut_args(|arg| if is_common(&arg) { arg.hide(true) } else { arg }));
        let mut section = Vec::new();
        man.render_synopsis_section(&mut section)?;
        man.render_description_section(&mut section)?;
        man.render_options_section(&mut section)?;
        writeln!(page, ".SS {}", command.get_name())?;
        for line in String::from_utf8_lossy(&section).lines() {
            writeln!(page, "{}", if line.starts_with(".SH") { ".PP" } else { line })?;
        }
        render_examples(command, &mut page)?;
    }
    Ok(String::from_utf8_lossy(&page).into())
}

/// Indented lines keep their breaks, which clap_mangen would fill.
fn render_examples(command: &clap::Command, page: &mut Vec<u8>) -> io::Result<()> {
    writeln!(page, ".PP")?;
    for line in command.get_after_help().map(ToString::to_string).unwrap_or_default().lines() {
        let escaped = line.replace('\\', "\\e").replace('-', "\\-").replace('\'', "\\(aq");
        match line.chars().next() {
            None => writeln!(page, ".PP")?,
            Some(' ') => writeln!(page, ".nf\n{escaped}\n.fi")?,
            Some(_) => writeln!(page, "\\&{escaped}")?,
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_page_covers_every_command_that_users_see() {
        let page = page().unwrap();
        for command in Cli::command().get_subcommands() {
            assert_eq!(page.contains(&format!(".SS {}\n", command.get_name())), !command.is_hide_set());
        }
        assert!(page.contains(r"\-\-writable\-git"));
    }
}

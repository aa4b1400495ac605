//! Arguments for which `-` means stdin.

use std::io::{self, Read};

use berth_actors::{
    limits,
    model::{Code, Result},
    session::Prompt,
};

/// Reads just far enough past `limit` to show that it is passed.
pub fn read(argument: String, limit: usize) -> Result<Vec<u8>> {
    if argument != "-" {
        return Ok(argument.into());
    }
    let mut bytes = Vec::new();
    match io::stdin().take(limit as u64 + 1).read_to_end(&mut bytes) {
        Ok(_) => Ok(bytes),
        Err(error) => Err(Code::InvalidRequest.error(format_args!("can't read stdin: {error}"))),
    }
}

/// A checked prompt, with a key that makes it safe to send again.
pub fn prompt(argument: String, key: Option<String>) -> Result<Prompt> {
    let bytes = read(argument, limits::PROMPT_BYTES)?;
    let key = Some(key.unwrap_or_else(limits::random_key));
    let prompt = Prompt { text: String::from_utf8_lossy(&bytes).into(), key };
    prompt.check()?;
    if prompt.text.as_bytes() != bytes {
        return Err(Code::InvalidRequest.error("the prompt is not UTF-8; convert it, for example with iconv"));
    }
    Ok(prompt)
}

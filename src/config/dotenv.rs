//! `NAME=value` lines, as people save them. Nothing is expanded, and no complaint quotes the file.

#[derive(Debug, PartialEq)]
pub struct Mistake {
    pub line: usize,
    pub message: &'static str,
}

pub fn parse(bytes: &[u8]) -> Result<Vec<(String, String)>, Mistake> {
    parse_with(bytes, "$")
}

/// For a caller that expands variables: a dollar that is quoted or escaped to be literal comes out doubled.
pub fn parse_templates(bytes: &[u8]) -> Result<Vec<(String, String)>, Mistake> {
    parse_with(bytes, "$$")
}

fn parse_with(bytes: &[u8], dollar: &str) -> Result<Vec<(String, String)>, Mistake> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    let text = text.replace("\r\n", "\n");
    let at = |offset: usize, message| Mistake { line: 1 + text[..offset].matches('\n').count(), message };
    if let Some(offset) =
        text.find(|letter| letter == '\0' || (malformed && letter == char::REPLACEMENT_CHARACTER))
    {
        return Err(at(offset, "this is not text; save the file as UTF-8"));
    }
    let (mut variables, mut rest) = (Vec::new(), text.trim_start());
    while !rest.is_empty() {
        let offset = text.len() - rest.len();
        if rest.starts_with('#') {
            take_line(&mut rest);
        } else {
            variables.push(assignment(&mut rest, dollar).map_err(|message| at(offset, message))?);
        }
        rest = rest.trim_start();
    }
    Ok(variables)
}

fn take_line<'a>(rest: &mut &'a str) -> &'a str {
    let line;
    (line, *rest) = rest.split_once('\n').unwrap_or((rest, ""));
    line
}

fn assignment(rest: &mut &str, dollar: &str) -> Result<(String, String), &'static str> {
    const FORM: &str = "write it as NAME=value, or begin it with # to leave it out";
    let (left, right) = rest.split_once('=').filter(|(left, _)| !left.contains('\n')).ok_or(FORM)?;
    let (["export", name] | [name]) = left.split_whitespace().collect::<Vec<_>>()[..] else {
        return Err(FORM);
    };
    if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte)) {
        return Err(FORM);
    }
    *rest = right.trim_start_matches([' ', '\t']);
    let value = match rest.chars().next() {
        Some(quote @ ('"' | '\'')) => quoted(rest, quote, dollar)?,
        Some('“' | '”' | '‘' | '’') => return Err("its quotes are curly; retype them as plain ones"),
        _ => {
            *rest = right;
            let line = take_line(rest);
            let comment = [" #", "\t#"].into_iter().filter_map(|mark| line.find(mark)).min();
            line[..comment.unwrap_or(line.len())].trim().into()
        }
    };
    Ok((name.into(), value))
}

/// It may span lines. Only double quotes have escapes.
fn quoted(rest: &mut &str, quote: char, dollar: &str) -> Result<String, &'static str> {
    const UNCLOSED: &str = "its quote is never closed; close it";
    let (mut value, mut letters) = (String::new(), rest[1..].chars());
    loop {
        match letters.next().ok_or(UNCLOSED)? {
            letter if letter == quote => break,
            '\\' if quote == '"' => match letters.next().ok_or(UNCLOSED)? {
                'n' => value.push('\n'),
                '$' => value.push_str(dollar),
                escaped @ ('"' | '\\' | '`') => value.push(escaped),
                other => value.extend(['\\', other]),
            },
            '$' if quote == '\'' => value.push_str(dollar),
            letter => value.push(letter),
        }
    }
    *rest = letters.as_str();
    match take_line(rest).trim().chars().next() {
        None | Some('#') => Ok(value),
        Some(_) => Err("there is more after its closing quote; put the whole value in the quotes"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let file = "# keys\nexport A=1 # one\n\n B = 'x # $y' # two\nC=\"a\\\"\\n\nb\"\nD=a#b=c\nE= # none\nexport=é";
        let expected =
            [("A", "1"), ("B", "x # $y"), ("C", "a\"\n\nb"), ("D", "a#b=c"), ("E", ""), ("export", "é")];
        let windows = format!("\u{feff}{}\r\n", file.replace('\n', "\r\n"));
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [file.as_bytes(), windows.as_bytes(), &utf16] {
            assert_eq!(parse(bytes).unwrap(), expected.map(|(name, value)| (name.into(), value.into())));
        }
    }

    #[test]
    fn a_mistake_has_its_line() {
        for bad in [
            &b"sk-bare-key\nB=2"[..],
            b"A='open\n",
            b"A='x'y",
            b"=x",
            b"A B=x",
            b"A=\xff",
            b"A=\0",
            "A=“x”".as_bytes(),
        ] {
            assert_eq!(parse(&[b"OK=1\n\n", bad].concat()).unwrap_err().line, 3);
        }
    }
}

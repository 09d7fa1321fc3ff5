//! Formats numbers for people, and makes users' text safe to print in a terminal or paste in a
//! shell.

use std::{borrow::Cow, time::Duration};

/// Whether `c` can control a terminal, break a line or reorder the text around it.
fn is_control(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Writes the control characters in `text` as escapes, such as `\n` and `\u{1b}`.
pub fn escape(text: &str) -> Cow<'_, str> {
    replace_chars(text, is_control, |c| c.escape_default().to_string())
}

/// Escapes the control characters that JSON allows in a string. The JSON's value stays the same.
pub fn escape_json(json: &str) -> Cow<'_, str> {
    replace_chars(json, |c| c >= '\x7f' && is_control(c), |c| format!("\\u{:04x}", c as u32))
}

fn replace_chars(
    text: &str,
    matches: impl Fn(char) -> bool,
    with: fn(char) -> String,
) -> Cow<'_, str> {
    if !text.contains(&matches) {
        return text.into();
    }
    text.chars().map(|c| if matches(c) { with(c) } else { c.into() }).collect()
}

/// The first `chars` characters of `text`, with an ellipsis if there are more.
pub fn truncate(text: &str, chars: usize) -> Cow<'_, str> {
    match text.char_indices().nth(chars) {
        Some((end, _)) => format!("{}…", &text[..end]).into(),
        None => text.into(),
    }
}

/// Quotes `word` for bash and zsh. Unlike the quoting of `shlex`, it escapes control characters.
pub fn shell_quote(word: &str) -> Cow<'_, str> {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_./:,@+".contains(c);
    if !word.is_empty() && word.chars().all(plain) {
        return word.into();
    }
    if !word.contains(is_control) {
        return format!("'{}'", word.replace('\'', r"'\''")).into();
    }
    // Octal escapes have a fixed length, so that the next character cannot become part of one.
    let byte = |byte: u8| match plain(byte.into()) {
        true => char::from(byte).to_string(),
        false => format!("\\{byte:03o}"),
    };
    format!("$'{}'", word.bytes().map(byte).collect::<String>()).into()
}

/// `1,234,567`.
pub fn number(n: u64) -> String {
    indicatif::HumanCount(n).to_string()
}

/// `1 event`, `1,200 events`.
pub fn count(n: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(n), if n == 1 { "" } else { "s" })
}

/// `12 B`, `1.50 MiB`.
pub fn size(bytes: u64) -> String {
    indicatif::HumanBytes(bytes).to_string()
}

/// `250ms`, `4.2s`, `3m 20s`, `2d 4h`.
pub fn duration(duration: Duration) -> String {
    let two_units = |large: u64, unit: &str, small: u64, small_unit: &str| match small {
        0 => format!("{large}{unit}"),
        _ => format!("{large}{unit} {small}{small_unit}"),
    };
    match duration.as_secs() {
        0 => format!("{}ms", duration.as_millis()),
        1..10 => format!("{:.1}s", duration.as_secs_f64()),
        s @ 10..60 => format!("{s}s"),
        s @ 60..3600 => two_units(s / 60, "m", s % 60, "s"),
        s @ 3600..86400 => two_units(s / 3600, "h", s / 60 % 60, "m"),
        s => two_units(s / 86400, "d", s / 3600 % 24, "h"),
    }
}

/// `0.4`, `1,200`.
pub fn rate(per_second: f64) -> String {
    match per_second {
        0.05..9.95 => format!("{per_second:.1}"),
        _ => number(per_second.round() as u64),
    }
}

/// Reads a `NAME=VALUE` argument.
pub fn pair(argument: &str) -> Result<(String, String), &'static str> {
    match argument.split_once('=') {
        Some((name, value)) if !name.is_empty() => Ok((name.into(), value.into())),
        _ => Err("write it as NAME=VALUE"),
    }
}

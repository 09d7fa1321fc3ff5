//! Values as people read them, and users' text made safe for a terminal or a shell.

use std::{borrow::Cow, time::Duration};

/// Whether `c` acts on a terminal, breaks a line or reorders the text around it.
pub fn is_control(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `text` with its control characters written as escapes, such as `\n` and `\u{1b}`.
pub fn harmless(text: &str) -> Cow<'_, str> {
    if !text.contains(is_control) {
        return text.into();
    }
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if is_control(c) { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown.into()
}

/// The first `chars` characters of `text`, with an ellipsis if there are more.
pub fn cut(text: &str, chars: usize) -> Cow<'_, str> {
    match text.char_indices().nth(chars) {
        Some((end, _)) => format!("{}…", &text[..end]).into(),
        None => text.into(),
    }
}

/// `word` as a shell must be given it. The result has no control characters.
pub fn shell_word(word: &str) -> Cow<'_, str> {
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
    let two = |large: u64, unit: &str, small: u64, small_unit: &str| match small {
        0 => format!("{large}{unit}"),
        _ => format!("{large}{unit} {small}{small_unit}"),
    };
    match duration.as_secs() {
        0 => format!("{}ms", duration.as_millis()),
        1..10 => format!("{:.1}s", duration.as_secs_f64()),
        s @ 10..60 => format!("{s}s"),
        s @ 60..3600 => two(s / 60, "m", s % 60, "s"),
        s @ 3600..86400 => two(s / 3600, "h", s / 60 % 60, "m"),
        s => two(s / 86400, "d", s / 3600 % 24, "h"),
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

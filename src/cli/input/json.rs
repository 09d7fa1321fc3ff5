//! Reads JSON Lines. Each line becomes a payload unchanged, and is parsed only to find its fields.

use std::{borrow::Cow, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

use super::{Error, Options, Row, field, lines::Lines};
use crate::text;

/// How many levels of nested fields an error message lists.
const LISTED_DEPTH: usize = 3;

#[derive(Default)]
pub struct JsonLines {
    /// Whether the user has been told of a row without the type field, and of one without the
    /// dedup field.
    has_noted_missing: [bool; 2],
}

impl JsonLines {
    /// Reads the current line as a row.
    pub fn read(
        &mut self,
        lines: &Lines,
        options: &Options,
        notes: &mut Vec<String>,
    ) -> Result<Row, Error> {
        let line = lines.number;
        // After one of these, the following lines are parts of one document and not rows.
        let document = match lines.bytes().trim_ascii() {
            [b'[', ..] if line == 1 => Some("an array: convert it with `jq -c '.[]'`"),
            b"{" => Some("an object that spans lines: convert it with `jq -c .`"),
            _ => None,
        };
        if let Some(document) = document {
            let cause = format!("JSON Lines has an object on each line, but this is {document}");
            return Err(Error::Fatal { line, cause });
        }
        let bad_row = |cause| Error::BadRow { line, cause };
        let text = lines.printable_text().map_err(bad_row)?.trim_end_matches(['\r', '\n']);
        let object = Members::parse(text).map_err(bad_row)?;
        let mut values = <[String; 3]>::default();
        for (index, path) in options.fields().into_iter().enumerate() {
            let Some(path) = path else { continue };
            match object.text_at(path).map_err(bad_row)? {
                Some(value) => values[index] = value,
                // Only the key is required.
                None if index == 0 => return Err(bad_row(object.missing(path))),
                None if std::mem::replace(&mut self.has_noted_missing[index - 1], true) => {}
                None => notes.push(format!(
                    "line {line}: {}; such rows go in without it",
                    object.missing(path)
                )),
            }
        }
        let [key, event_type, dedup_id] = values;
        Ok(Row { line, last_line: line, key, event_type, dedup_id, payload: text.into() })
    }
}

/// The members of one JSON object or array, with their values left unparsed. Unlike a map, it keeps
/// repeated names, so that an ambiguous key field can be refused.
#[derive(Default)]
struct Members<'a> {
    names: Vec<Cow<'a, str>>,
    values: Vec<&'a RawValue>,
}

impl<'a> Members<'a> {
    fn parse(text: &'a str) -> Result<Self, String> {
        if !text.trim_ascii_start().starts_with('{') {
            return Err("it is not a JSON object".into());
        }
        serde_json::from_str(text).map_err(|error| {
            let message = error.to_string();
            let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
            format!("it is not valid JSON: {cause} at column {}", error.column())
        })
    }

    /// The members of a nested value. An array's elements are named by their positions.
    fn inside(value: &'a RawValue) -> Self {
        if !value.get().starts_with('[') {
            return Self::parse(value.get()).unwrap_or_default();
        }
        let values: Vec<_> = serde_json::from_str(value.get()).unwrap_or_default();
        Self { names: (0..values.len()).map(|index| index.to_string().into()).collect(), values }
    }

    /// The value at a dotted path, such as `user.id`. A member's name may itself contain dots.
    fn value_at(&self, path: &str) -> Result<Option<&'a RawValue>, String> {
        if let Some(index) = field::find(&self.names, path)? {
            return Ok(Some(self.values[index]));
        }
        for (dot, _) in path.match_indices('.') {
            if let Some(index) = field::find(&self.names, &path[..dot])? {
                return Self::inside(self.values[index]).value_at(&path[dot + 1..]);
            }
        }
        Ok(None)
    }

    fn text_at(&self, path: &str) -> Result<Option<String>, String> {
        let Some(value) = self.value_at(path)? else { return Ok(None) };
        Ok(Some(match value.get().as_bytes() {
            [b'"', ..] => serde_json::from_str(value.get())
                .map_err(|_| format!("the field {path:?} has half of a surrogate pair"))?,
            [b'{' | b'[', ..] => {
                let inner = Self::inside(value);
                let example = format!("{path}.{}", inner.names.first().map_or("id", |name| name));
                return Err(format!(
                    "the field {path:?} is not a string or a number (name a part of it, as in {example:?})"
                ));
            }
            b"null" => String::new(),
            _ => normalize_number(value.get()),
        }))
    }

    fn missing(&self, path: &str) -> String {
        let mut paths = Vec::new();
        self.collect_paths("", 1, &mut paths);
        field::missing(path, &paths)
    }

    fn collect_paths(&self, prefix: &str, depth: usize, paths: &mut Vec<String>) {
        for (name, value) in self.names.iter().zip(&self.values) {
            let path = format!("{prefix}{}", text::truncate(name, 60));
            match Self::parse(value.get()) {
                Ok(inner) if depth < LISTED_DEPTH && !inner.names.is_empty() => {
                    inner.collect_paths(&format!("{path}."), depth + 1, paths);
                }
                _ => paths.push(path),
            }
        }
    }
}

/// Keeps a number's digits as written, so that long ids lose no precision. Whole numbers such as
/// `12.0` and `1.2e1` become `12`.
pub fn normalize_number(written: &str) -> String {
    if let Some((whole, fraction)) = written.split_once('.')
        && fraction.bytes().all(|digit| digit == b'0')
    {
        return whole.into();
    }
    match written.contains(['e', 'E']).then(|| written.parse::<f64>()) {
        Some(Ok(value)) if value.fract() == 0.0 && value.abs() < 1e15 => value.to_string(),
        _ => written.into(),
    }
}

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        /// Without `borrow`, serde would copy every name.
        #[derive(Deserialize)]
        struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

        while let Some((Name(name), value)) = map.next_entry()? {
            self.names.push(name);
            self.values.push(value);
        }
        Ok(self)
    }
}

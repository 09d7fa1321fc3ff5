//! JSON Lines: each line is a payload as it stands, and is parsed only to find its fields.

use std::{borrow::Cow, fmt, io::BufRead};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

use super::{Error, Options, Row, field, lines::Lines};

/// How deep an error looks for fields to list.
const LISTED_DEPTH: usize = 3;

pub struct Json {
    key_field: Option<String>,
    /// The type's and the dedup id's, which a row may lack.
    optional_fields: [Option<String>; 2],
    noted_missing: [bool; 2],
}

impl Json {
    pub fn new(options: &Options) -> Self {
        Self {
            key_field: options.key_field.clone(),
            optional_fields: [options.type_field.clone(), options.dedup_field.clone()],
            noted_missing: [false; 2],
        }
    }

    pub fn read(
        &mut self,
        lines: &mut Lines<impl BufRead>,
        notes: &mut Vec<String>,
    ) -> Result<Option<Row>, Error> {
        if !lines.advance_to_text()? {
            return Ok(None);
        }
        let line = lines.number();
        // The lines that follow these would be parts of a document, not rows.
        let remedy = match lines.bytes().trim_ascii() {
            [b'[', ..] if line == 1 => Some("an array: convert it with `jq -c '.[]'`"),
            b"{" => Some("an object that spans lines: convert it with `jq -c .`"),
            _ => None,
        };
        if let Some(remedy) = remedy {
            let cause = format!("JSON Lines has an object on each line, but this is {remedy}");
            return Err(Error::Stuck { line, cause });
        }
        let row = lines.text().and_then(|text| self.row(line, text, notes));
        row.map(Some).map_err(|cause| Error::Row { line, cause })
    }

    fn row(&mut self, line: u64, text: &str, notes: &mut Vec<String>) -> Result<Row, String> {
        let object = Members::parse(text)?;
        let key = match &self.key_field {
            Some(path) => object.text_at(path)?.ok_or_else(|| object.missing(path))?,
            None => String::new(),
        };
        let mut optional = [String::new(), String::new()];
        for (index, path) in self.optional_fields.iter().enumerate() {
            let Some(path) = path else { continue };
            match object.text_at(path)? {
                Some(value) => optional[index] = value,
                None if std::mem::replace(&mut self.noted_missing[index], true) => {}
                None => notes.push(format!(
                    "line {line}: {}; such rows go in without it",
                    object.missing(path)
                )),
            }
        }
        let [event_type, dedup_id] = optional;
        Ok(Row { line, last_line: line, key, event_type, dedup_id, payload: text.into() })
    }
}

/// One level of an object or array, with the values left unparsed.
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

    /// What is within `value`. An array's members are named by their positions.
    fn within(value: &'a RawValue) -> Self {
        if !value.get().starts_with('[') {
            return Self::parse(value.get()).unwrap_or_default();
        }
        let values: Vec<_> = serde_json::from_str(value.get()).unwrap_or_default();
        Self { names: (0..values.len()).map(|index| index.to_string().into()).collect(), values }
    }

    /// The value at a dotted path. A name may itself have dots in it.
    fn at(&self, path: &str) -> Result<Option<&'a RawValue>, String> {
        if let Some(index) = field::find(&self.names, path)? {
            return Ok(Some(self.values[index]));
        }
        for (dot, _) in path.match_indices('.') {
            if let Some(index) = field::find(&self.names, &path[..dot])? {
                return Self::within(self.values[index]).at(&path[dot + 1..]);
            }
        }
        Ok(None)
    }

    fn text_at(&self, path: &str) -> Result<Option<String>, String> {
        let Some(value) = self.at(path)? else { return Ok(None) };
        Ok(Some(match value.get().as_bytes() {
            [b'"', ..] => serde_json::from_str(value.get())
                .map_err(|_| format!("the field {path:?} has half of a surrogate pair"))?,
            [b'{' | b'[', ..] => {
                return Err(format!(
                    "the field {path:?} is not a string or a number (name a part of it, as in {:?})",
                    format!(
                        "{path}.{}",
                        Self::within(value).names.first().map_or("id", |name| name)
                    )
                ));
            }
            b"null" => String::new(),
            _ => number(value.get()),
        }))
    }

    fn missing(&self, path: &str) -> String {
        let mut paths = Vec::new();
        self.list("", 1, &mut paths);
        field::missing(path, &paths)
    }

    fn list(&self, prefix: &str, depth: usize, paths: &mut Vec<String>) {
        for (name, value) in self.names.iter().zip(&self.values) {
            let path = format!("{prefix}{}", crate::cli::text::cut(name, 60));
            match Self::parse(value.get()) {
                Ok(inner) if depth < LISTED_DEPTH && !inner.names.is_empty() => {
                    inner.list(&format!("{path}."), depth + 1, paths);
                }
                _ => paths.push(path),
            }
        }
    }
}

/// A number's digits as written, however many. But `12.0` and `1.2e1` are the same key as `12`.
fn number(written: &str) -> String {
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
        /// A bare `Cow` would always be copied.
        #[derive(Deserialize)]
        struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

        while let Some((Name(name), value)) = map.next_entry()? {
            self.names.push(name);
            self.values.push(value);
        }
        Ok(self)
    }
}

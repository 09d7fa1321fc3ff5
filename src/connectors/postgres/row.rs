//! A row of the outbox: how it is selected, and how it becomes an event.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use keylane::{BoxError, proto as pb};
use keylane_core::limits::{
    HEADER_BYTES, HEADERS, KEY_BYTES, LONGEST_DURATION, NAME_BYTES, PAYLOAD_BYTES,
    POSTGRES_HEADERS_BYTES,
};
use prost::Message;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio_postgres::types::{FromSql, Type};

use super::table::Table;

/// Computes a row's [`Lane`].
pub(super) const LANE: &str = r#"CASE WHEN key::text <> ''
    THEN hashtextextended(key::text COLLATE "C", 0) ELSE hashint8extended(id::int8, 1) END"#;

/// The columns whose size is limited. PostgreSQL sends only the size of a value that is too large.
const LIMITED: [(&str, usize); 4] = [
    ("key", KEY_BYTES),
    ("payload", PAYLOAD_BYTES),
    ("type", NAME_BYTES),
    ("headers", POSTGRES_HEADERS_BYTES),
];
/// Where the first of them is in the result. Each is followed by its size.
const FIRST_LIMITED: usize = 4;

/// Identifies the rows that must stay in order: a hash of the key, or of the id if there is no key.
pub(super) type Lane = i64;

/// One version of one row. The id alone would not do: a truncated table may give it out again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct RowVersion {
    pub id: i64,
    /// The transaction that wrote it.
    pub xmin: i32,
}

pub(super) struct Row {
    pub version: RowVersion,
    pub lane: Lane,
    /// The event, or why the row cannot be one.
    pub event: Result<pb::Event, String>,
}

/// A value as PostgreSQL sent it.
pub(super) struct Raw<'a>(pub &'a [u8]);

impl<'a> FromSql<'a> for Raw<'a> {
    fn from_sql(_: &Type, raw: &'a [u8]) -> Result<Self, BoxError> {
        Ok(Self(raw))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

struct Xid(i32);

impl FromSql<'_> for Xid {
    fn from_sql(_: &Type, raw: &[u8]) -> Result<Self, BoxError> {
        Ok(Self(i32::from_be_bytes(raw.try_into()?)))
    }

    fn accepts(given: &Type) -> bool {
        *given == Type::XID
    }
}

impl RowVersion {
    /// Reads a result that starts with `id` and `xmin`.
    pub fn read(row: &tokio_postgres::Row) -> Result<Self, tokio_postgres::Error> {
        Ok(Self { id: row.try_get(0)?, xmin: row.try_get::<_, Xid>(1)?.0 })
    }
}

impl Row {
    /// The statement whose results [`read`](Self::read) takes. `rest` follows the table's name.
    pub fn select(table: &Table, rest: &str) -> String {
        let converted = LIMITED.map(|(column, _)| match table.type_of(column) {
            None => format!("NULL::text AS {column}"),
            Some("bytea") => column.into(),
            Some(_) => format!("{column}::text"),
        });
        let limited = LIMITED.map(|(column, limit)| {
            let size = format!("octet_length({column})");
            format!("CASE WHEN {size} <= {limit} THEN {column} END, {size}")
        });
        let delay = table.type_of("delay").map_or("NULL", |_| "date_part('epoch', delay)");
        format!(
            "SELECT id::int8, xmin, lane, delay, {} FROM (
                SELECT id, xmin, {LANE} AS lane, {delay}::float8 AS delay, {} FROM {} {rest}
            ) AS batch ORDER BY batch.id",
            limited.join(", "),
            converted.join(", "),
            table.name,
        )
    }

    pub fn read(row: &tokio_postgres::Row) -> Result<Self, tokio_postgres::Error> {
        let mut values = [(None, 0); LIMITED.len()];
        for (value, at) in values.iter_mut().zip((FIRST_LIMITED..).step_by(2)) {
            let size = row.try_get::<_, Option<i32>>(at + 1)?.unwrap_or_default() as usize;
            let bytes = row.try_get::<_, Option<Raw<'_>>>(at)?.map(|raw| raw.0);
            // Conversion to UTF-8 may have made it longer.
            *value = (bytes, bytes.map_or(size, <[u8]>::len));
        }
        let event = to_event(values, row.try_get(3)?);
        Ok(Self { version: RowVersion::read(row)?, lane: row.try_get(2)?, event })
    }

    pub fn bytes(&self) -> usize {
        self.event.as_ref().map_or(0, Message::encoded_len)
    }
}

/// No message quotes a value, because a row may hold secrets.
fn to_event(values: [(Option<&[u8]>, usize); 4], delay: Option<f64>) -> Result<pb::Event, String> {
    for ((column, limit), (_, size)) in LIMITED.into_iter().zip(values) {
        if size > limit {
            return Err(format!("its {column} column has {size} bytes, and the limit is {limit}"));
        }
    }
    let [key, payload, kind, headers] = values.map(|(bytes, _)| bytes);
    let text = |column, bytes: &[u8]| {
        String::from_utf8(bytes.into()).map_err(|_| format!("its {column} is not UTF-8"))
    };
    Ok(pb::Event {
        key: text("key", key.ok_or("its key is null")?)?,
        payload: Bytes::copy_from_slice(payload.unwrap_or_default()),
        r#type: text("type", kind.unwrap_or_default())?,
        headers: headers.map(to_headers).transpose()?.unwrap_or_default(),
        delay: delay.filter(|seconds| *seconds > 0.0).map(to_delay).transpose()?,
        ..Default::default()
    })
}

fn to_headers(json: &[u8]) -> Result<BTreeMap<String, String>, String> {
    let malformed = |_| "its headers are not a JSON object of Unicode text";
    let object: Option<BTreeMap<String, &RawValue>> =
        serde_json::from_slice(json).map_err(malformed)?;
    let mut headers = BTreeMap::new();
    for (name, value) in object.unwrap_or_default() {
        let value = match value.get() {
            "null" => continue,
            nested if nested.starts_with(['{', '[']) => {
                return Err("one of its headers is an object or an array".into());
            }
            string if string.starts_with('"') => serde_json::from_str(string).map_err(malformed)?,
            scalar => scalar.to_owned(),
        };
        headers.insert(name, value);
    }
    let bytes: usize = headers.iter().map(|(name, value)| name.len() + value.len()).sum();
    if headers.len() > HEADERS || bytes > HEADER_BYTES {
        let count = headers.len();
        return Err(format!(
            "it has {count} headers of {bytes} bytes, and the limits are {HEADERS} and {HEADER_BYTES}"
        ));
    }
    Ok(headers)
}

fn to_delay(seconds: f64) -> Result<prost_types::Duration, &'static str> {
    let delay = Duration::try_from_secs_f64(seconds).ok().filter(|it| *it <= LONGEST_DURATION);
    delay.and_then(|it| it.try_into().ok()).ok_or("its delay is over the limit of ten years")
}

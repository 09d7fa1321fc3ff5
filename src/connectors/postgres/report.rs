//! What the source has done, and what it is doing.

use std::fmt;

use serde::Serialize;

#[derive(Clone, Default, Serialize)]
pub struct Report {
    pub state: State,
    /// Rows that this process has pushed and deleted.
    pub stored: u64,
    /// Rows that an interrupted session had pushed, and that this process only deleted.
    pub recovered: u64,
    /// An estimate of the rows that wait to be read: the span of their ids.
    pub lag: u64,
    /// Keys whose first row cannot be pushed.
    pub blocked: u64,
    /// The oldest few of those rows.
    pub blocked_rows: Vec<BlockedRow>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Connecting,
    Standby,
    Copying,
}

#[derive(Clone, Serialize)]
pub struct BlockedRow {
    pub id: i64,
    pub reason: String,
}

impl Report {
    /// Forgets what was true only of the session that has ended.
    pub(super) fn restart(&mut self) {
        *self = Self { stored: self.stored, recovered: self.recovered, ..Self::default() };
    }
}

impl fmt::Display for BlockedRow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "row {} cannot be pushed: {}", self.id, self.reason)
    }
}

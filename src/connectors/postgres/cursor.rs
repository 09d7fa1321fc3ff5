//! Where a read of the table may start without missing a row.
//!
//! Reading from the lowest id is always right, but passes over every blocked row, and every deleted
//! row that vacuum has not removed. So the cursor keeps a floor below which no row is left to copy.
//!
//! A transaction may commit a low id late. It holds a lock on the table from before it takes the id
//! until it ends. So once all writers that were seen together with an id have ended, every lower id is
//! visible or will never be.

/// A lower floor saves too little to be used. So in a young table, ids may even go backwards.
const LOWEST_FLOOR: i64 = 10_000;

/// The transactions that are writing to the table.
#[derive(Default)]
pub(super) struct Writers {
    pub running: Vec<String>,
    /// A prepared transaction may have changed its name, so it could be any earlier writer.
    pub any_prepared: bool,
}

#[derive(Default)]
pub(super) struct Cursor {
    floor: Option<i64>,
    /// Every row up to this id has been committed or rolled back.
    settled: Option<i64>,
    /// An id that is settled once these writers have ended.
    unsettled: Option<(i64, Vec<String>)>,
}

impl Cursor {
    /// The lowest id that the next read needs.
    pub fn start(&self) -> i64 {
        self.floor.filter(|floor| *floor >= LOWEST_FLOOR).unwrap_or(i64::MIN)
    }

    /// The lowest id that may still be committed.
    fn first_unsettled(&self) -> i64 {
        self.settled.map_or(i64::MIN, |id| id.saturating_add(1))
    }

    /// Notes a committed id, and the writers that were listed after it was seen.
    pub fn observe(&mut self, id: Option<i64>, writers: Writers) {
        if writers.any_prepared {
            return;
        }
        let ended =
            self.unsettled.take_if(|(_, old)| !old.iter().any(|it| writers.running.contains(it)));
        self.settled = self.settled.max(ended.map(|(id, _)| id));
        if writers.running.is_empty() {
            self.settled = self.settled.max(id);
        } else if self.unsettled.is_none() {
            self.unsettled = id.map(|id| (id, writers.running));
        }
    }

    /// Notes the lowest id that a read returned.
    pub fn advance(&mut self, lowest: Option<i64>) {
        self.floor = Some(self.first_unsettled().min(lowest.unwrap_or(i64::MAX)));
    }

    /// Makes the next read start at or below this id.
    pub fn rewind(&mut self, id: i64) {
        self.floor = self.floor.min(Some(id));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn start_after(cursor: &mut Cursor, id: i64, running: &[&str], any_prepared: bool) -> i64 {
        let running = running.iter().map(|&it| it.into()).collect();
        cursor.observe(Some(id), Writers { running, any_prepared });
        cursor.advance(None);
        cursor.start()
    }

    #[test]
    fn the_floor_passes_an_id_only_after_the_writers_seen_with_it_have_ended() {
        let mut cursor = Cursor::default();
        assert_eq!(start_after(&mut cursor, 20_000, &[], false), 20_001);
        assert_eq!(start_after(&mut cursor, 30_000, &["a"], false), 20_001);
        assert_eq!(start_after(&mut cursor, 40_000, &["a", "b"], false), 20_001);
        assert_eq!(start_after(&mut cursor, 45_000, &["b"], true), 20_001);
        assert_eq!(start_after(&mut cursor, 50_000, &["b"], false), 30_001);
        cursor.advance(Some(30_000));
        assert_eq!(cursor.start(), 30_000);
        cursor.rewind(5);
        assert_eq!(cursor.start(), i64::MIN);
    }
}

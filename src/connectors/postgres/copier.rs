//! The loop of the source that holds the lock: read, record, push, delete.

use std::time::{Duration, Instant};

use futures_util::FutureExt;
use keylane::{Client, ErrorKind, Stop, proto as pb};
use keylane_core::limits::{POSTGRES_BATCH_BYTES, POSTGRES_BATCH_ROWS, POSTGRES_BLOCKED_KEYS};
use parking_lot::Mutex;
use tokio::time::sleep;
use tracing::warn;

use super::{
    Error, Options, Report, State,
    blocked::Blocked,
    cursor::Cursor,
    outbox::Outbox,
    row::{Lane, Row, RowVersion},
    sink::{SLOTS, Sink},
};

/// How often the cursor, the blocked rows and the report are brought up to date. These statements
/// also show PostgreSQL that the source is alive, so it is well under the least `--takeover-after`.
const UPKEEP_INTERVAL: Duration = Duration::from_millis(250);
/// The search for rows below the cursor may take one part in this many of the time.
const SWEEP_SHARE: u32 = 20;
/// The wait while the queue is full.
const PAUSE: Duration = Duration::from_millis(100);
const PAUSE_WARNING_INTERVAL: Duration = Duration::from_secs(60);

pub(super) struct Copier<'a> {
    outbox: Outbox,
    sink: Sink<'a>,
    cursor: Cursor,
    blocked: Blocked,
    report: &'a Mutex<Report>,
    poll_interval: Duration,
    /// How many rows to ask for. It follows how many the last round could use.
    limit: usize,
    /// The highest id that has been seen in the table.
    highest: Option<i64>,
    /// The id that the last round reached, if it left rows behind.
    behind: Option<i64>,
    next_upkeep: Instant,
    next_sweep: Instant,
    next_pause_warning: Instant,
}

/// What to do after a round.
#[derive(PartialEq)]
enum Next {
    /// Some rows were refused, and others were held back with them.
    Repeat,
    Continue,
    WaitForRows,
    Pause(String),
}

impl<'a> Copier<'a> {
    /// Finishes the last batch of the previous session.
    pub async fn resume(
        mut outbox: Outbox,
        client: &'a Client,
        options: &'a Options,
        report: &'a Mutex<Report>,
    ) -> Result<Self, Error> {
        let (last, prefix) = (outbox.last_batch.take(), outbox.prefix.clone());
        let (sink, positions) = Sink::resume(client, &options.queue, prefix, last.as_ref()).await?;
        if let Some(last) = last {
            let stored =
                last.stored(&outbox.prefix, &positions, &outbox.keys(&last.versions()).await?);
            outbox.delete(&stored).await?;
            report.lock().recovered += stored.len() as u64;
        }
        report.lock().state = State::Copying;
        let now = Instant::now();
        Ok(Self {
            outbox,
            sink,
            cursor: Cursor::default(),
            blocked: Blocked::default(),
            report,
            poll_interval: options.poll_interval,
            limit: SLOTS,
            highest: None,
            behind: None,
            next_upkeep: now,
            next_sweep: now,
            next_pause_warning: now,
        })
    }

    pub async fn run(mut self, stop: &Stop) -> Result<(), Error> {
        while stop.draining().now_or_never().is_none() {
            self.upkeep().await?;
            let next = self.round().await?;
            // Refused keys are tried again only after a clean round, so they cannot starve the others.
            let has_released = next != Next::Repeat && self.release_due();
            match next {
                Next::Repeat | Next::Continue => {}
                Next::WaitForRows if has_released => {}
                Next::WaitForRows => self.wait_for_rows(stop).await?,
                Next::Pause(reason) => {
                    if self.next_pause_warning <= Instant::now() {
                        self.next_pause_warning = Instant::now() + PAUSE_WARNING_INTERVAL;
                        warn!("rows wait in the table, because {reason}");
                    }
                    sleep(PAUSE).await;
                }
            }
        }
        self.summarize();
        Ok(())
    }

    async fn wait_for_rows(&mut self, stop: &Stop) -> Result<(), Error> {
        let poll = Instant::now() + self.poll_interval;
        loop {
            tokio::select! {
                () = self.outbox.database.notified() => return Ok(()),
                () = stop.draining() => return Ok(()),
                () = sleep(poll.min(self.next_upkeep).saturating_duration_since(Instant::now())) => {}
            }
            if poll <= Instant::now() || self.upkeep().await? || self.release_due() {
                return Ok(());
            }
        }
    }

    fn release_due(&mut self) -> bool {
        self.blocked.release_due().map(|id| self.cursor.rewind(id)).is_some()
    }

    async fn round(&mut self) -> Result<Next, Error> {
        if self.blocked.is_full() {
            let reason =
                format!("{POSTGRES_BLOCKED_KEYS} keys are blocked: fix or delete their rows");
            return Ok(Next::Pause(reason));
        }
        let start = self.cursor.start();
        let (rows, has_more) = self.outbox.read(start, &self.blocked.held(), self.limit).await?;
        let last = rows.last().map(|row| row.version.id);
        self.cursor.advance(rows.first().map(|row| row.version.id));
        self.highest = self.highest.max(last);
        self.behind = last.filter(|_| has_more);
        if has_more {
            // Large rows end a read early, and the rest of its result is wasted.
            let average = rows.iter().map(Row::bytes).sum::<usize>() / rows.len();
            let fitting = POSTGRES_BATCH_BYTES.div_ceil(average + 1);
            self.limit = POSTGRES_BATCH_ROWS.min(4 * rows.len()).min(fitting);
        }
        let (rows, events) = self.admit(rows, start);
        if !rows.is_empty()
            && let Some(next) = self.copy(&rows, events, start).await?
        {
            self.behind = Some(rows[0].0.id);
            return Ok(next);
        }
        self.blocked.forget_released(self.behind.unwrap_or(i64::MAX));
        Ok(if has_more { Next::Continue } else { Next::WaitForRows })
    }

    /// Blocks the lanes of invalid rows, and returns the rows that are not behind one.
    fn admit(&mut self, rows: Vec<Row>, start: i64) -> (Vec<(RowVersion, Lane)>, Vec<pb::Event>) {
        let admitted = rows.into_iter().filter_map(|Row { version, lane, event }| {
            if self.blocked.holds(lane) {
                return None;
            }
            let event = event.map_err(|reason| self.blocked.invalid(lane, version, start, &reason));
            Some(((version, lane), event.ok()?))
        });
        admitted.unzip()
    }

    /// Moves these rows to the queue. Returns what to do if some of them had to stay.
    async fn copy(
        &mut self,
        rows: &[(RowVersion, Lane)],
        events: Vec<pb::Event>,
        start: i64,
    ) -> Result<Option<Next>, Error> {
        let batch = self.sink.prepare(rows).await?;
        self.outbox.record(&batch).await?;
        let results = self.sink.push(&batch, events).await?;
        let (mut stored, mut full, mut has_twin) = (Vec::new(), None, false);
        for (&(version, lane), result) in rows.iter().zip(results) {
            match result {
                Ok(false) => stored.push(version),
                Ok(true) => has_twin = true,
                Err(error) => match error.kind() {
                    ErrorKind::BehindRefused => {}
                    ErrorKind::KeyFull | ErrorKind::KeyBanned | ErrorKind::Invalid => {
                        self.blocked.refused(lane, version, start, error.to_string());
                    }
                    _ => _ = full.get_or_insert(error),
                },
            }
        }
        self.outbox.delete(&stored).await?;
        self.report.lock().stored += stored.len() as u64;
        if has_twin {
            // This source never repeats a position, so these rows were not stored.
            self.outbox.rename_sources().await?;
            let message =
                "a copy of this database feeds the same queue, so this one takes new source names";
            return Err(Error::Database(message.into()));
        }
        if stored.len() == rows.len() {
            return Ok(None);
        }
        self.limit = self.limit.min(SLOTS.max(2 * stored.len()));
        Ok(Some(match full {
            Some(error) if stored.is_empty() => Next::Pause(error.to_string()),
            _ => Next::Repeat,
        }))
    }

    /// Does nothing unless it is due. Returns whether it has found rows to read.
    async fn upkeep(&mut self) -> Result<bool, Error> {
        if Instant::now() < self.next_upkeep {
            return Ok(false);
        }
        let above = self.highest.map_or(i64::MIN, |id| id.saturating_add(1));
        let (newest, writers) = self.outbox.writers(above).await?;
        self.highest = self.highest.max(newest);
        self.cursor.observe(self.highest, writers);
        let unchanged = self.outbox.keys(&self.blocked.invalid_rows()).await?.into_keys().collect();
        let fixed = self.blocked.release_changed(&unchanged).map(|id| self.cursor.rewind(id));
        let found = self.sweep().await?;
        self.summarize();
        self.next_upkeep = Instant::now() + UPKEEP_INTERVAL;
        Ok(found || fixed.is_some())
    }

    /// Starts over if a row has appeared below the cursor, as after a restore or with an explicit id.
    async fn sweep(&mut self) -> Result<bool, Error> {
        let (start, began) = (self.cursor.start(), Instant::now());
        if start == i64::MIN || began < self.next_sweep {
            return Ok(false);
        }
        let found = self.outbox.has_row_below(start, &self.blocked.held()).await?;
        self.next_sweep = began + SWEEP_SHARE * began.elapsed();
        if found {
            (self.cursor, self.highest) = (Cursor::default(), None);
        }
        Ok(found)
    }

    fn summarize(&self) {
        let mut report = self.report.lock();
        (report.blocked, report.blocked_rows) = self.blocked.summarize();
        report.lag = self.highest.zip(self.behind).map_or(0, |(highest, at)| highest.abs_diff(at));
    }
}

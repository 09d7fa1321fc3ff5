//! Writes the log: flushing, starting a new segment, truncating, purging, and saving the vote.
//!
//! A group of entries is written only after the previous group is synced, and a segment is created only after the
//! previous one is complete. So a power loss can tear only the last group of the last segment.

use std::sync::Arc;

use bytes::Bytes;

use super::entry::next_index;
use super::files::{FileRef, Name};
use super::manifest::{DataFile, Layout};
use super::scan::index_file;
use super::segment_writer::SegmentWriter;
use super::state::MAX_ENTRY_BYTES;
use super::watermark::Watermark;
use super::{Entry, Error, LogId, Result, Store};

pub(super) const VOTE: &str = "vote";

pub(super) struct Writer {
    pub segment: SegmentWriter,
    pub watermark: Watermark,
    pub watermark_is_synced: bool,
}

impl Store {
    /// Makes every entry appended so far durable. After [`Error::Full`] it may be called again; any
    /// other error stops the store.
    pub fn flush(&self) -> Result<()> {
        let through = next_index(self.last());
        self.flush_before(&mut self.0.writer.lock(), through)
    }

    /// Says whether the bodies that are appended from now on will probably be read from the disk. Only then do they
    /// go through the page cache.
    pub fn set_expects_reads(&self, expects_reads: bool) {
        self.state().expects_reads = expects_reads;
    }

    /// Durably removes the entries after `index`, or all of them.
    pub fn truncate_after(&self, index: Option<u64>) -> Result<()> {
        let mut writer = self.0.writer.lock();
        self.flush_before(&mut writer, u64::MAX)?;
        let state = self.state();
        let cut = state.clamp(index.map_or(0, |index| index.saturating_add(1))..u64::MAX);
        if cut.is_empty() {
            return Ok(());
        }
        if cut.start < next_index(state.layout.checkpointed()) {
            return Err(Error::Refused(format!("log entry {} is in a checkpoint", cut.start)));
        }
        drop(state);
        self.lower_watermark(&mut writer, cut.start)?;
        self.truncate_files(&mut writer, cut.start).map_err(|error| self.stop_on(error))
    }

    /// Purges the entries through `last`. If that is beyond the end of the log, the log restarts after it.
    pub fn purge(&self, last: LogId) -> Result<()> {
        if last.index < next_index(self.purged()) {
            return Ok(());
        }
        if last.index >= next_index(self.last()) {
            let _compactor = self.0.compactor.lock();
            return self.restart_log(&mut self.0.writer.lock(), last, |_| {});
        }
        self.flush_through(last.index)?;
        self.state().layout.purged = Some(last);
        Ok(())
    }

    /// Durably replaces the vote, after all that was appended before.
    pub fn save_vote(&self, vote: Bytes) -> Result<()> {
        let mut writer = self.0.writer.lock();
        self.flush_before(&mut writer, u64::MAX)?;
        self.0.files.replace(VOTE, &vote)?;
        self.state().vote = Some(vote);
        Ok(())
    }

    /// Prepares the space for the next small flushes. Call this after reporting a flush, so that it does not wait.
    pub fn write_zeros(&self) {
        self.0.writer.lock().segment.write_zeros(self.0.options.segment_bytes);
    }

    /// Writes the watermark if it has changed, without syncing it.
    pub fn write_watermark(&self) {
        self.write_watermark_with(&mut self.0.writer.lock());
    }

    /// Like [`Self::write_watermark`], but does nothing if that would mean waiting for the log's writer.
    pub fn try_write_watermark(&self) {
        if let Some(mut writer) = self.0.writer.try_lock() {
            self.write_watermark_with(&mut writer);
        }
    }

    fn write_watermark_with(&self, writer: &mut Writer) {
        let watermark = self.state().watermark();
        if watermark != writer.watermark && watermark.write(&self.0.watermark).is_ok() {
            (writer.watermark, writer.watermark_is_synced) = (watermark, false);
        }
    }

    pub(super) fn sync_watermark(&self) -> Result<()> {
        self.write_watermark();
        let was_synced = std::mem::replace(&mut self.0.writer.lock().watermark_is_synced, true);
        if was_synced { Ok(()) } else { self.0.watermark.sync() }
    }

    pub(super) fn flush_through(&self, index: u64) -> Result<()> {
        if index < self.state().synced() { self.0.files.check() } else { self.flush() }
    }

    pub(super) fn flush_before(&self, writer: &mut Writer, index: u64) -> Result<()> {
        self.0.files.check()?;
        while self.state().unwritten().next().is_some_and(|entry| entry.id.index < index) {
            self.write_group(writer).map_err(|error| match error {
                Error::Full(_) => {
                    self.state().free_space.take(u64::MAX);
                    error
                }
                _ => self.stop_on(error),
            })?;
        }
        Ok(())
    }

    fn write_group(&self, writer: &mut Writer) -> Result<()> {
        let segment_bytes = self.0.options.segment_bytes;
        let size = self.state().layout.active().index.size;
        if size >= segment_bytes {
            // If the new segment cannot be created, for example for lack of file descriptors, keep using the old
            // one.
            match self.roll(writer) {
                Err(Error::Io { .. }) if size < MAX_ENTRY_BYTES as u64 => {}
                rolled => rolled?,
            }
        }
        let state = self.state();
        let synced = next_index(state.layout.last_written().or(state.layout.purged));
        let (mut group, mut end) = (Vec::<Entry>::new(), state.layout.active().index.size);
        for entry in state.unwritten() {
            end += entry.size() as u64;
            group.push(entry.clone());
            if end >= segment_bytes {
                break;
            }
        }
        let expects_reads = state.expects_reads;
        drop(state);

        let headers: Vec<_> = group.iter().map(|entry| entry.header(synced)).collect();
        let encoded: Vec<_> = headers.iter().map(|header| header.encode(self.0.salt)).collect();
        let mut parts = Vec::with_capacity(3 * group.len());
        for (entry, header) in group.iter().zip(&encoded) {
            parts.extend([header, entry.records()]);
            parts.extend(entry.pieces().iter().map(|piece| &piece.framed()[..]));
        }
        writer.segment.set_direct(!expects_reads);
        writer.segment.append(&parts)?;

        let mut state = self.state();
        let index = state.layout.active_index();
        group.iter().zip(&headers).for_each(|(it, header)| index.add_entry(header, it.pieces()));
        state.written(&group, self.0.options.tail_bytes);
        Ok(())
    }

    /// Closes the active segment, and starts a new one.
    pub(super) fn roll(&self, writer: &mut Writer) -> Result<()> {
        let name = Name::Log(self.state().layout.active().name().number() + 1);
        writer.segment.trim()?;
        let segment = SegmentWriter::new(self.0.files.create(name)?, 0)?;
        self.0.files.sync_directory()?;
        writer.segment = segment;

        let file_ref = FileRef::new(&self.0.files, name, true);
        let layout = &mut self.state().layout;
        layout.active_index().blocks.shrink_to_fit();
        layout.log.push(DataFile { file_ref, index: Arc::default(), live: None });
        Ok(())
    }

    /// Starts an empty log after `last`, and applies `change` in the same manifest. The old segments are sealed.
    /// The caller must hold the compactor's lock.
    pub(super) fn restart_log(
        &self,
        writer: &mut Writer,
        last: LogId,
        change: impl Fn(&mut Layout),
    ) -> Result<()> {
        self.flush_before(writer, u64::MAX)?;
        self.lower_watermark(writer, last.index)?;
        self.roll(writer)?;
        let _reading = self.0.reading.write();
        self.change_layout(|layout| {
            layout.sealed.extend(layout.log.drain(..layout.log.len() - 1));
            layout.purged = Some(last);
            change(layout);
        })?;
        self.state().reset();
        Ok(())
    }

    fn lower_watermark(&self, writer: &mut Writer, synced: u64) -> Result<()> {
        writer.watermark.synced = writer.watermark.synced.min(synced);
        writer.watermark.write(&self.0.watermark)?;
        self.0.watermark.sync()
    }

    /// Removes the entries from `first` on. Later segments are deleted first, so that a crash leaves no gap.
    fn truncate_files(&self, writer: &mut Writer, first: u64) -> Result<()> {
        let _reading = self.0.reading.write();
        let layout = self.state().layout.clone();
        let (position, mut log) = (layout.segment_of(first), layout.log);
        let later = log.split_off(position + 1);
        for segment in later.iter().rev() {
            self.0.files.remove(&segment.name().to_string())?;
            self.0.files.sync_directory()?;
        }
        let file = log[position].file_ref.open()?;
        let index = index_file(&file, self.0.salt, log[position].index.size, first)?;
        file.truncate(index.size)?;
        file.sync()?;
        writer.segment = SegmentWriter::new(file, index.size)?;

        // Compaction may have taken segments from the front meanwhile.
        let mut state = self.state();
        let kept = state.layout.log.len() - later.len();
        state.layout.log.truncate(kept);
        state.layout.log[kept - 1].index = Arc::new(index);
        state.reset();
        Ok(())
    }

    fn stop_on(&self, error: Error) -> Error {
        self.0.files.stop(format_args!("the log cannot be written ({error})"))
    }
}

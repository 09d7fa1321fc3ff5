//! `keylane backup` and `keylane restore`.

use std::{
    fs::File,
    io::{self, BufReader, IsTerminal, Write},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use futures_util::TryStreamExt;
use indicatif::{ProgressBar, ProgressStyle};
use keylane::Stop;

use super::{
    connection::Connection,
    data::{DataDirectory, now},
    exit::Exit,
    file::InputFile,
    output,
};
use crate::{
    offline::{self, ArchiveWriter},
    text::{count, size},
};

#[derive(clap::Args)]
pub struct Backup {
    /// The new file to write, or - for standard output
    file: PathBuf,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
pub struct Restore {
    /// What `keylane backup` wrote, or - for standard input
    file: PathBuf,
    #[command(flatten)]
    data: DataDirectory,
}

impl Backup {
    pub async fn run(self) -> Result<()> {
        let (path, name) = (&self.file, self.file.display());
        if path == "-" {
            if io::stdout().is_terminal() {
                return Err(Exit::Invalid.error("a backup is not text: name a file, or use a pipe"));
            }
            output::make_private();
            let summary = self.download(io::stdout(), "standard output".into()).await?;
            output::stderr_line(format_args!("backed up {summary}"));
            return Ok(());
        }
        if path.exists() {
            return Err(Exit::Invalid.error(format!("{name} exists already: name a new file")));
        }
        // The file gets its name only once it is complete and synced. Only its owner can read it.
        let folder = path.parent().filter(|it| *it != "").unwrap_or(Path::new("."));
        let write_error =
            |cause: io::Error| anyhow::anyhow!("cannot write {name}: {}", cause.kind());
        let temporary = tempfile::NamedTempFile::with_prefix_in(".keylane-backup-", folder)
            .map_err(write_error)?;
        let summary = self.download(temporary.as_file(), name.to_string()).await?;
        temporary.as_file().sync_all().map_err(write_error)?;
        temporary.persist_noclobber(path).map_err(|error| write_error(error.error))?;
        File::open(folder).and_then(|folder| folder.sync_all()).map_err(write_error)?;
        output::line(format_args!("backed up {summary} to {name}"))
    }

    async fn download(&self, out: impl Write, name: String) -> Result<String> {
        let copy = async {
            let admin = self.connection.admin().await?;
            let version = admin.cluster().await?.version;
            let mut chunks = std::pin::pin!(admin.backup().await?);
            let (mut archive, progress) =
                (ArchiveWriter::new(out, name.clone(), version)?, progress());
            while let Some(piece) = chunks.try_next().await? {
                archive.push(piece.shard, &piece.chunk)?;
                progress.inc(piece.chunk.len() as u64);
            }
            let (mut out, events) = archive.finish()?;
            out.flush().with_context(|| format!("cannot write {name}"))?;
            Ok(format!("{} ({})", count(events, "event"), size(progress.position())))
        };
        let stop = Stop::on_signals()?;
        tokio::select! {
            copied = copy => copied,
            () = stop.draining() => Err(Exit::Interrupted.error("stopped: no backup was made")),
        }
    }
}

impl Restore {
    pub fn run(self) -> Result<()> {
        let InputFile { name, reader, .. } = InputFile::open(&self.file)?;
        let mut input = BufReader::new(progress().wrap_read(reader));
        let restored = offline::restore(&mut input, &name, &self.data.path, now())?;
        drop(input);
        let micros = restored.time.as_micros().min(now().as_micros());
        output::line(format_args!(
            "restored {} in {} to {}, as of {}",
            count(restored.events, "event"),
            count(restored.queues as u64, "queue"),
            self.data.path.display(),
            humantime::format_rfc3339_seconds(
                SystemTime::UNIX_EPOCH + Duration::from_micros(micros)
            ),
        ))?;
        output::line(
            "the queues are paused: start the server, then run `keylane queue resume QUEUE` for each",
        )
    }
}

/// A progress bar that is drawn only on a terminal, and erased when it is dropped.
fn progress() -> ProgressBar {
    let style = ProgressStyle::with_template("{binary_bytes} at {binary_bytes_per_sec}");
    ProgressBar::no_length().with_style(style.expect("a valid template"))
}

//! `keylane backup` and `keylane restore`.

use std::{
    fs::File,
    io::{self, BufReader, IsTerminal, Read, Write},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use futures_util::TryStreamExt;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::signal::unix::{SignalKind, signal};

use super::{
    connection::Connection,
    data::{DataDirectory, now},
    exit::Exit,
    output,
    text::{count, size},
};
use crate::offline::{self, ArchiveWriter};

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
                return Err(
                    Exit::Invalid.because("a backup is not text: name a file, or use a pipe")
                );
            }
            output::make_private();
            let summary = self.download(io::stdout(), "standard output".into()).await?;
            output::note(format_args!("backed up {summary}"));
            return Ok(());
        }
        if path.exists() {
            return Err(Exit::Invalid.because(format!("{name} exists already: name a new file")));
        }
        // The name appears only once the backup is whole and durable. Only its owner may read it.
        let folder = path.parent().filter(|it| *it != "").unwrap_or(Path::new("."));
        let cannot = |cause: io::Error| anyhow::anyhow!("cannot write {name}: {}", cause.kind());
        let draft =
            tempfile::NamedTempFile::with_prefix_in(".keylane-backup-", folder).map_err(cannot)?;
        let summary = self.download(draft.as_file(), name.to_string()).await?;
        draft.as_file().sync_all().map_err(cannot)?;
        draft.persist_noclobber(path).map_err(|error| cannot(error.error))?;
        File::open(folder).and_then(|folder| folder.sync_all()).map_err(cannot)?;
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
        let mut terminated = signal(SignalKind::terminate())?;
        let interrupted = || Err(Exit::Interrupted.because("stopped: no backup was made"));
        tokio::select! {
            copied = copy => copied,
            _ = tokio::signal::ctrl_c() => interrupted(),
            _ = terminated.recv() => interrupted(),
        }
    }
}

impl Restore {
    pub fn run(self) -> Result<()> {
        let (name, input): (_, Box<dyn Read>) = if self.file == Path::new("-") {
            ("standard input".into(), Box::new(io::stdin()))
        } else {
            let name = self.file.display().to_string();
            let cannot = |cause| Exit::BadInput.because(format!("cannot read {name}: {cause}"));
            (name.clone(), Box::new(File::open(&self.file).map_err(cannot)?))
        };
        let mut input = BufReader::new(progress().wrap_read(input));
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

/// Drawn only on a terminal, and gone when it is dropped.
fn progress() -> ProgressBar {
    let style = ProgressStyle::with_template("{binary_bytes} at {binary_bytes_per_sec}");
    ProgressBar::no_length().with_style(style.expect("a valid template"))
}

//! Prints events as JSON lines, for `keylane work` without a command.
//!
//! Every write holds whole lines, so that several workers can share a file or a pipe.

use std::{io, sync::Arc};

use anyhow::Result;
use keylane::{Delivery, Failure};

use super::{
    Shutdown,
    line_writer::{ATOMIC_BYTES, LineWriter},
};
use crate::{
    cli::{event, output},
    text,
};

pub struct Printer {
    out: LineWriter,
    shutdown: Shutdown,
}

impl Printer {
    pub fn new(shutdown: Shutdown) -> Result<Self> {
        Ok(Self { out: LineWriter::new(io::stdout()).map_err(output::write_error)?, shutdown })
    }

    pub async fn print(self: Arc<Self>, events: Vec<Delivery>) -> Result<(), Failure> {
        let write = move || {
            self.write(&events).map_err(|error| self.shutdown.fail(output::write_error(error)))
        };
        tokio::task::spawn_blocking(write).await?
    }

    fn write(&self, events: &[Delivery]) -> io::Result<()> {
        let (mut lines, mut bytes) = (Vec::new(), 0);
        for event in events {
            let line = format!(
                "{}\n",
                text::escape_json(&serde_json::to_string(&event::Json::from(event))?)
            );
            if bytes + line.len() > ATOMIC_BYTES {
                self.write_unless_lost(&lines)?;
                lines.clear();
                bytes = 0;
            }
            bytes += line.len();
            lines.push((event, line));
        }
        self.write_unless_lost(&lines)
    }

    /// Leaves out events whose lease expired while the reader was slow. Their next holder prints
    /// them.
    fn write_unless_lost(&self, lines: &[(&Delivery, String)]) -> io::Result<()> {
        let held = lines.iter().filter(|(event, _)| !event.is_lost());
        self.out.write_lines(held.map(|(_, line)| line.as_str()).collect::<String>().as_bytes())
    }
}

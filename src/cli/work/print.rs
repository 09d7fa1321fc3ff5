//! Printing events as JSON lines.
//!
//! Every write ends with a line, so that workers can share a file or a pipe.

use std::{io, sync::Arc};

use anyhow::Result;
use keylane::{Delivery, Failure};

use super::{
    Halt,
    sink::{ATOMIC_BYTES, Sink},
};
use crate::cli::{event, output};

pub struct Printer {
    out: Sink,
    halt: Halt,
}

impl Printer {
    pub fn new(halt: Halt) -> Result<Self> {
        Ok(Self { out: Sink::new(io::stdout()).map_err(output::failure)?, halt })
    }

    pub async fn print(self: Arc<Self>, events: Vec<Delivery>) -> Result<(), Failure> {
        let write =
            move || self.write(&events).map_err(|error| self.halt.because(output::failure(error)));
        tokio::task::spawn_blocking(write).await?
    }

    fn write(&self, events: &[Delivery]) -> io::Result<()> {
        let (mut lines, mut bytes) = (Vec::new(), 0);
        for event in events {
            let line = output::inert(serde_json::to_string(&event::Json::from(event))?) + "\n";
            if bytes + line.len() > ATOMIC_BYTES {
                self.write_held(&lines)?;
                lines.clear();
                bytes = 0;
            }
            bytes += line.len();
            lines.push((event, line));
        }
        self.write_held(&lines)
    }

    /// A slow reader can outlast a lease, and the key's next holder prints those events.
    fn write_held(&self, lines: &[(&Delivery, String)]) -> io::Result<()> {
        let held = lines.iter().filter(|(event, _)| !event.is_lost());
        self.out.write_lines(held.map(|(_, line)| line.as_str()).collect::<String>().as_bytes())
    }
}

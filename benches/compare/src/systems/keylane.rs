//! Keylane with its default settings.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use futures_util::StreamExt;
use keylane::{Client, Delivery, Event, Failure};

use super::{Queue, System};
use crate::load::BatchStream;
use crate::process::Process;
use crate::recorder::{Handler, Recorder};

pub fn start(program: &Path, dir: &Path, port: u16) -> Result<Process> {
    let listen = format!("127.0.0.1:{port}");
    let arguments = ["serve", "--data", "data", "--listen", &listen, "--http", "127.0.0.1:0"];
    Process::start(Command::new(program).args(arguments), dir)
}

pub struct Keylane {
    pub port: u16,
}

impl Keylane {
    async fn connect(&self) -> Result<Client> {
        Ok(Client::connect(format!("127.0.0.1:{}", self.port)).await?)
    }
}

#[async_trait]
impl System for Keylane {
    async fn create(&self, queue: &Queue) -> Result<()> {
        self.connect().await?.admin().create_queue(&queue.name, &[]).await?;
        Ok(())
    }

    async fn produce(&self, queue: &Queue, mut stream: BatchStream) -> Result<()> {
        let producer =
            self.connect().await?.producer(&queue.name).batch_events(queue.batch).build();
        while let Some(batch) = stream.next().await {
            let events = batch.into_iter().map(|it| Event::new(it.key.to_string(), it.payload));
            producer.send_batch(events).await?;
        }
        Ok(producer.close().await?)
    }

    async fn consume(&self, queue: &Queue, _: usize, recorder: Arc<Recorder>) -> Result<()> {
        let confirmed = recorder.clone();
        let worker = (self.connect().await?.worker(&queue.name))
            .on_confirm(move |events| confirmed.acked(events as usize));
        if queue.handler == Handler::Instant {
            // Flat out, it takes events in batches, as the others' consumers do.
            let handler = move |events: Vec<Delivery>| {
                let recorder = recorder.clone();
                async move {
                    for event in events {
                        recorder.handle(event.payload()).await;
                    }
                    Ok(())
                }
            };
            return Ok(worker.run_batches(queue.batch, handler).await?);
        }
        // Where handlers take time, it has as many as the others: one for each consumer.
        let worker = if queue.handler == Handler::Slow { worker.concurrency(1) } else { worker };
        let handler = move |event: Delivery| {
            let recorder = recorder.clone();
            async move {
                let succeeded = recorder.handle(event.payload()).await;
                if succeeded { Ok(()) } else { Err(Failure::new("it always fails")) }
            }
        };
        Ok(worker.run(handler).await?)
    }

    async fn delete(&self, queue: &Queue) -> Result<()> {
        Ok(self.connect().await?.admin().delete_queue(&queue.name).await?)
    }
}

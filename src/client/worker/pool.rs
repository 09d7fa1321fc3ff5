//! Runs async handlers on a fixed number of tasks. Each task makes one handler call after another.

use std::{panic::AssertUnwindSafe, pin::pin, sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::{runtime::Handle, task::JoinSet, time::Instant};

use super::{
    Delivery, Failure, Worker,
    inbox::BatchSize,
    session::Session,
    shared::{Shared, Slot},
};
use crate::{Error, client::producer::HandlerSends};

/// Tasks yield this often, so that handlers that never wait cannot starve the session.
const YIELD_INTERVAL: Duration = Duration::from_micros(500);

/// `invoke` takes the events of a call, and returns the handler's future.
pub(super) async fn run<C, F>(
    worker: Worker,
    calls: usize,
    size: BatchSize,
    invoke: C,
) -> Result<(), Error>
where
    C: Fn(&mut Vec<Delivery>) -> F + Send + Sync + 'static,
    F: Future<Output = Result<(), Failure>> + Send + 'static,
{
    let hello = worker.hello(calls, size)?;
    let (shared, invoke, stop) =
        (Shared::new(&worker.queue), Arc::new(invoke), worker.stop.clone());
    let mut handlers = JoinSet::new();
    for _ in 0..calls {
        handlers
            .spawn(HandlerSends::track(run_slot(Slot::new(shared.clone(), size), invoke.clone())));
    }
    let mut session = pin!(Session::spawn(worker, hello, shared.clone()));
    tokio::select! {
        result = &mut session => result,
        () = stop.cancelled() => {
            shared.inbox().cancel(Instant::now());
            handlers.abort_all();
            session.await
        }
    }
}

async fn run_slot<C, F>(mut slot: Slot, invoke: Arc<C>)
where
    C: Fn(&mut Vec<Delivery>) -> F,
    F: Future<Output = Result<(), Failure>>,
{
    let mut result = Ok(());
    let mut last_yield = Instant::now();
    loop {
        let now = Instant::now();
        if !slot.next_call(&result, now) {
            slot.shared.wake_handler.notified().await;
            last_yield = Instant::now();
            continue;
        }
        if now - last_yield > YIELD_INTERVAL {
            tokio::task::yield_now().await;
            last_yield = Instant::now();
        }
        let handler = async {
            let finished = slot.interrupt.run(pin!(invoke(&mut slot.events))).await;
            // After an interrupt, a batch's other leases are released without using an attempt.
            finished.unwrap_or_else(|| Err(Failure::release()))
        };
        let caught = AssertUnwindSafe(handler).catch_unwind().await;
        result = caught.unwrap_or_else(|panic| Err(Failure::from_panic(panic)));
        if let Some(sends) = HandlerSends::take().filter(|_| result.is_ok()) {
            slot.finish_after(sends, &Handle::current());
        }
    }
}

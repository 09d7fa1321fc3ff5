//! Async handlers: a fixed number of tasks, each taking one turn after another.

use std::{
    panic::{AssertUnwindSafe, resume_unwind},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use futures_util::FutureExt;
use tokio::{runtime::Handle, task::JoinSet, time::Instant};
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, Span};

use super::{
    Delivery, Failure, Worker,
    desk::{Desk, Seat},
    inbox::Shape,
    session::Session,
};
use crate::{Error, ErrorKind, client::producer::Sends};

/// Handlers that never wait must still let the session renew and ack.
const LONGEST_STRETCH: Duration = Duration::from_micros(500);

/// `call` takes a turn's events, and gives the handler's future and the span to run it in.
pub(super) async fn run<C, F>(
    worker: Worker,
    calls: usize,
    shape: Shape,
    call: C,
) -> Result<(), Error>
where
    C: Fn(&mut Vec<Delivery>) -> (F, Span) + Send + Sync + 'static,
    F: Future<Output = Result<(), Failure>> + Send + 'static,
{
    let hello = worker.hello(calls, shape)?;
    let (desk, call, stop) = (Arc::new(Desk::default()), Arc::new(call), worker.stop.clone());
    let mut handlers = JoinSet::new();
    for _ in 0..calls {
        handlers.spawn(Sends::watch(handle(Seat::new(desk.clone(), shape), call.clone())));
    }
    // A task of its own, so that leases are renewed whatever else the caller's task does.
    let session = Session::new(worker, hello, desk.clone());
    let mut session = AbortOnDropHandle::new(tokio::spawn(session.run()));
    let ended = tokio::select! {
        ended = &mut session => ended,
        () = stop.cancelled() => {
            desk.inbox().cancel(Instant::now());
            handlers.abort_all();
            session.await
        }
    };
    ended.unwrap_or_else(|error| match error.try_into_panic() {
        Ok(panic) => resume_unwind(panic),
        Err(_) => Err(Error::new(ErrorKind::Closed, "the worker's runtime has shut down")),
    })
}

async fn handle<C, F>(mut seat: Seat, call: Arc<C>)
where
    C: Fn(&mut Vec<Delivery>) -> (F, Span),
    F: Future<Output = Result<(), Failure>>,
{
    let mut result = Ok(());
    let mut rested = Instant::now();
    loop {
        let now = Instant::now();
        if !seat.next_turn(&result, now) {
            seat.desk.work.notified().await;
            rested = Instant::now();
            continue;
        }
        if now - rested > LONGEST_STRETCH {
            tokio::task::yield_now().await;
            rested = Instant::now();
        }
        let handler = async {
            let (future, span) = call(&mut seat.events);
            let finished = seat.interrupt.run(pin!(future.instrument(span))).await;
            // In a batch, the events of leases that are not lost go back with no attempt used.
            finished.unwrap_or_else(|| Err(Failure::postpone(Duration::ZERO)))
        };
        let caught = AssertUnwindSafe(handler).catch_unwind().await;
        result = caught.unwrap_or_else(|panic| Err(Failure::from_panic(panic)));
        if let Some(sends) = Sends::take().filter(|_| result.is_ok()) {
            seat.finish_after(sends, &Handle::current());
        }
    }
}

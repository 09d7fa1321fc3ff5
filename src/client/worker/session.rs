//! Owns a worker's stream to the server: connects, sends reports, receives leases and reconnects.
//!
//! When a stream breaks, handlers keep running, and the next stream resumes their leases. The inbox's
//! timers run the whole time, so handlers learn of a lost lease even if no server can be reached.

use std::{future::pending, panic::resume_unwind, pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, stream::FuturesUnordered};
use http::uri::PathAndQuery;
use keylane_core::limits::{LONGEST_DURATION, MIB, REQUEST_BYTES};
use prost::Message;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Stop, Worker,
    inbox::{Inbox, LossCause, MAX_REPORT_BYTES, Problems},
    request::Request,
    response::Response,
    shared::Shared,
};
use crate::{
    Client, Error, ErrorKind,
    client::{
        backoff::Backoff,
        bidi_stream::BidiStream,
        connection::Connection,
        locator::Locator,
        log, random_id,
        stream_limit::{ASSUMED_BYTES, StreamLimit},
        timer::Timer,
    },
    proto as pb,
};

const PATH: PathAndQuery = PathAndQuery::from_static("/keylane.v1.WorkerService/Work");
/// While handlers still have work, outcomes are batched for this long between requests.
const REPORT_INTERVAL: Duration = Duration::from_millis(1);
/// Requests are filled to about this size, which keeps them within the server's limits.
const REQUEST_TARGET_BYTES: usize = MIB;
/// How long a stopping worker waits for the server: after its last handler returns, or after a cancel.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);
const CANCEL_TIMEOUT: Duration = Duration::from_secs(2);
/// While leases are held: the longest delay between reconnects, and the shortest timeout for one.
const RESUME_DELAY: Duration = Duration::from_millis(250);
const RESUME_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a stream that has reached a proxy's limit waits for confirmations before it is replaced.
const FULL_STREAM_WAIT: Duration = Duration::from_millis(250);
/// A timer that fires this late shows that the process was suspended or the runtime was blocked.
const SUSPENDED_AFTER: Duration = Duration::from_millis(500);

type Stream = BidiStream<Request, Response>;

/// Why a stream has ended, or could not be opened.
enum StreamEnd {
    /// The worker has stopped: everything is confirmed, or it no longer waits for the server.
    Stopped,
    /// A proxy would cut the stream if it carried more.
    Full(Arc<Connection>),
    Broken(Error),
}

pub(super) struct Session {
    worker: Worker,
    hello: pb::Hello,
    shared: Arc<Shared>,
    worker_id: Bytes,
    /// The number of streams opened so far.
    streams: u64,
    stream_limit: StreamLimit,
    backoff: Backoff,
    /// The index of the address that was tried last.
    last_node: Option<usize>,
    /// Why there is no stream.
    outage: Option<Error>,
    /// The kind of outage that was last logged, so that each is logged once.
    logged: Option<ErrorKind>,
    /// When a stopping worker gives up waiting for the server.
    stop_deadline: Option<Instant>,
    timer: Timer,
}

impl Session {
    /// Runs on a task of its own, so that leases are renewed whatever else the caller's task does.
    pub async fn spawn(worker: Worker, hello: pb::Hello, shared: Arc<Shared>) -> Result<(), Error> {
        let stop = worker.stop.clone();
        let mut session = Self {
            worker,
            hello,
            shared: shared.clone(),
            worker_id: random_id(),
            streams: 0,
            stream_limit: StreamLimit::default(),
            backoff: Backoff::default(),
            last_node: None,
            outage: None,
            logged: None,
            stop_deadline: None,
            timer: Timer::default(),
        };
        let task = tokio::spawn(async move {
            // Each poll of `forward_stop` locks the shared `Stop`. In a `FuturesUnordered`, it is polled only
            // when it has been woken.
            let mut forwarding = FuturesUnordered::from_iter([forward_stop(&stop, &shared)]);
            tokio::select! {
                biased;
                Some(never) = forwarding.next() => never,
                result = session.run() => result,
            }
        });
        AbortOnDropHandle::new(task).await.unwrap_or_else(|error| match error.try_into_panic() {
            Ok(panic) => resume_unwind(panic),
            Err(_) => Err(Error::new(ErrorKind::Closed, "the worker's runtime has shut down")),
        })
    }

    async fn run(&mut self) -> Result<(), Error> {
        let refusal = self.keep_connected().await.err();
        self.shared.inbox().close(Instant::now());
        // Handlers whose leases were lost may still be running.
        loop {
            self.run_timers(Instant::now());
            let next_timer = {
                let inbox = self.shared.inbox();
                if !inbox.has_running() || inbox.is_cancelled() {
                    break;
                }
                inbox.next_timer()
            };
            tokio::select! {
                () = self.shared.wake_session.notified() => {}
                () = self.timer.sleep_until_first([next_timer]) => {}
            }
        }
        match (refusal, self.shared.inbox().in_doubt()) {
            (Some(refusal), _) => Err(refusal),
            (None, 0) => Ok(()),
            (None, in_doubt) => {
                let lost = Error::new(ErrorKind::Unavailable, "their leases were lost");
                let cause = self.outage.as_ref().unwrap_or(&lost);
                let message = format!("{in_doubt} handled events may be delivered again: {cause}");
                Err(Error::new(cause.kind(), message))
            }
        }
    }

    /// Returns when the worker has stopped, or when the server refuses it permanently.
    async fn keep_connected(&mut self) -> Result<(), Error> {
        let (mut delay, mut connection) = (Duration::ZERO, None);
        loop {
            let (end, lasted) = match self.open(delay, connection.take()).await {
                Ok((stream, first)) => {
                    let began = Instant::now();
                    (self.serve(stream, first).await, began.elapsed() >= RESUME_DELAY)
                }
                Err(end) => (end, false),
            };
            let error = match end {
                StreamEnd::Stopped => return Ok(()),
                StreamEnd::Full(same) => {
                    self.stream_limit.on_full();
                    self.shared.inbox().disconnect(Instant::now());
                    (delay, connection) = (Duration::ZERO, Some(same));
                    continue;
                }
                StreamEnd::Broken(error) => self.outage.insert(error).clone(),
            };
            let (is_draining, is_urgent) = {
                let (mut inbox, now) = (self.shared.inbox(), Instant::now());
                inbox.disconnect(now);
                (inbox.is_draining(), inbox.renewal_interval(now).is_some())
            };
            if !error.is_retryable()
                && !matches!(error.kind(), ErrorKind::QueueNotFound | ErrorKind::Evicted)
            {
                return if is_draining { Ok(()) } else { Err(error) };
            }
            if !error.is_from_server() {
                self.stream_limit.on_cut();
            }
            delay = self.reconnect_delay(&error, lasted);
            if is_urgent {
                delay = delay.min(RESUME_DELAY);
            }
        }
    }

    /// If the stream `lasted` a while, reconnects at once and without a warning, because proxies
    /// routinely end long streams.
    fn reconnect_delay(&mut self, error: &Error, lasted: bool) -> Duration {
        if lasted {
            self.backoff = Backoff::default();
            if error.is_outage() {
                tracing::debug!(queue = self.hello.queue, "reconnecting: {error}");
                return Duration::ZERO;
            }
        }
        if self.logged.replace(error.kind()) != Some(error.kind()) {
            log::warn(
                &self.hello.queue,
                format_args!("cannot work, and will keep trying: {error}"),
            );
        }
        self.backoff.after(error)
    }

    /// Connects, unless `connection` is given, and sends the hello.
    async fn open(
        &mut self,
        delay: Duration,
        connection: Option<Arc<Connection>>,
    ) -> Result<(Stream, Response), StreamEnd> {
        self.stream_limit.on_new_stream();
        let (client, queue) = (self.worker.client.clone(), self.hello.queue.clone());
        let limit =
            self.shared.inbox().renewal_interval(Instant::now()).map(|it| it.max(RESUME_TIMEOUT));
        let avoid = self.last_node;
        let connecting = async {
            if let Some(connection) = connection {
                return Ok(connection);
            }
            if !delay.is_zero() {
                sleep(delay).await;
            }
            with_timeout(limit, connect(&client, queue, limit.is_some(), avoid)).await
        };
        let connection = self.while_offline(connecting, false).await?;

        (self.streams, self.last_node) = (self.streams + 1, Some(connection.index));
        let leases = self.shared.inbox().resume(Instant::now());
        let resume = pb::Resume { worker_id: self.worker_id.clone(), stream: self.streams, leases };
        let hello = Some(pb::Hello { resume: Some(resume), ..self.hello.clone() });
        let request = pb::WorkRequest { hello, sequence: 1, ..Default::default() };
        let (bytes, request) = (request.encoded_len(), Request::new(request, 0));
        let opening =
            with_timeout(limit, BidiStream::open(client, connection, PATH, Some(request)));
        let opened = self.while_offline(opening, true).await;
        if matches!(opened, Err(StreamEnd::Broken(_)))
            && (bytes > REQUEST_BYTES
                || (bytes > self.stream_limit.remaining().min(MIB) && limit.is_none()))
        {
            // A hello of this size may never get through, and its leases have expired or will expire.
            self.shared.inbox().close(Instant::now());
            let message =
                format!("a hello that names {bytes} bytes of leases failed: lower max_inbox");
            return Err(StreamEnd::Broken(Error::new(ErrorKind::Unavailable, message)));
        }
        let opened = opened?;
        let offset = self.stream_limit.on_write(bytes);
        self.stream_limit.on_response(offset);
        Ok(opened)
    }

    /// Awaits one step of connecting, and runs the timers meanwhile. After the hello has been sent,
    /// leases may be on their way, so even a stopping worker waits briefly for them.
    async fn while_offline<T>(
        &mut self,
        step: impl Future<Output = Result<T, Error>>,
        said_hello: bool,
    ) -> Result<T, StreamEnd> {
        let (mut step, shared) = (pin!(step), self.shared.clone());
        loop {
            let now = Instant::now();
            self.run_timers(now);
            let wake = {
                let inbox = shared.inbox();
                let limit = match inbox.can_resume() {
                    true => inbox.grace().clamp(CANCEL_TIMEOUT, DRAIN_TIMEOUT),
                    false if inbox.is_draining() && !said_hello => return Err(StreamEnd::Stopped),
                    false => CANCEL_TIMEOUT,
                };
                if self.has_timed_out(&inbox, limit, now) {
                    return Err(StreamEnd::Stopped);
                }
                [inbox.next_timer(), self.stop_deadline]
            };
            tokio::select! {
                biased;
                result = &mut step => return result.map_err(StreamEnd::Broken),
                () = shared.wake_session.notified() => {}
                () = self.timer.sleep_until_first(wake) => {}
            }
        }
    }

    /// Whether a stopping worker has waited for `limit` since its last handler returned.
    fn has_timed_out(&mut self, inbox: &Inbox, limit: Duration, now: Instant) -> bool {
        let at = match inbox.is_cancelled() {
            true => now + CANCEL_TIMEOUT,
            false if inbox.is_draining() && !inbox.has_running() => now + limit,
            false => return false,
        };
        *self.stop_deadline.insert(self.stop_deadline.map_or(at, |earlier| earlier.min(at))) <= now
    }

    async fn serve(&mut self, mut stream: Stream, mut first: Response) -> StreamEnd {
        self.outage = None;
        if self.logged.take().is_some() {
            tracing::info!(queue = self.hello.queue, "connected to {}", stream.connection.address);
        }
        // An older server sends no grace, and its leases end with the stream.
        first.rest.grace.get_or_insert_default();
        self.receive(first);
        let shared = self.shared.clone();
        let mut report_at = Instant::now();
        let mut close_at = None;
        // The sequence and end offset of a request whose confirmation shows how much the stream carries.
        let mut probe = None;
        // Every stream may carry some reports, however large its hello was.
        let mut min_room = ASSUMED_BYTES;
        loop {
            let now = Instant::now();
            if self.run_timers(now) {
                let message = format!("{} confirms nothing", stream.connection.address);
                return StreamEnd::Broken(Error::new(ErrorKind::TimedOut, message));
            }
            let (request, wake) = {
                let mut inbox = shared.inbox();
                let is_idle = !inbox.has_running() && !inbox.has_reports();
                if inbox.is_draining() && is_idle && inbox.is_confirmed() {
                    break;
                }
                if self.has_timed_out(&inbox, DRAIN_TIMEOUT, now) {
                    let late = Error::new(ErrorKind::TimedOut, "the worker could not stop in time");
                    self.outage = Some(late);
                    return StreamEnd::Stopped;
                }
                // Without a grace, replacing the stream would lose the leases just as a cut does.
                let room = if inbox.grace().is_zero() {
                    usize::MAX
                } else {
                    self.stream_limit.remaining()
                };
                let room =
                    room.max(min_room).saturating_sub(MAX_REPORT_BYTES).min(REQUEST_TARGET_BYTES);
                if room == 0 && inbox.has_reports() {
                    let at = *close_at.get_or_insert(now + FULL_STREAM_WAIT);
                    if inbox.is_confirmed() || at <= now {
                        return StreamEnd::Full(stream.connection.clone());
                    }
                }
                let is_batching = inbox.has_reports() && inbox.has_ready() && now < report_at;
                let request =
                    if is_batching || room == 0 { None } else { inbox.take_request(room, now) };
                let more = (inbox.has_reports() && room > 0).then_some(report_at);
                (request, [inbox.next_timer(), more, close_at, self.stop_deadline])
            };
            if let Some((request, bytes)) = request {
                let offset = self.stream_limit.on_write(bytes);
                probe.get_or_insert((request.rest.sequence, offset));
                stream.send(request);
                (report_at, min_room) = (now + REPORT_INTERVAL, 0);
            }
            tokio::select! {
                biased;
                response = stream.next() => {
                    let response = match response {
                        Ok(response) => response,
                        Err(error) => return StreamEnd::Broken(error),
                    };
                    if let Some((_, offset)) = probe.take_if(|it| it.0 <= response.rest.confirmed) {
                        self.stream_limit.on_response(offset);
                    }
                    self.receive(response);
                }
                () = shared.wake_session.notified() => {}
                () = self.timer.sleep_until_first(wake) => {}
            }
        }
        // Everything is confirmed. Wait for the end only so that the server sees a goodbye, not a crash.
        let _ = timeout(CANCEL_TIMEOUT, stream.close()).await;
        StreamEnd::Stopped
    }

    fn receive(&self, response: Response) {
        let mut inbox = self.shared.inbox();
        let confirmed = inbox.receive(response, Instant::now());
        let has_ready = inbox.has_ready();
        drop(inbox);
        if has_ready {
            self.shared.wake_handler.notify_last();
        }
        if let (Some(hook), 1..) = (&self.worker.on_confirm, confirmed) {
            hook(confirmed);
        }
    }

    /// Runs the inbox's timers and logs lost leases. Returns true if the stream has stalled.
    fn run_timers(&self, now: Instant) -> bool {
        let Some(problems) = self.shared.inbox().run_timers(now) else { return false };
        let Problems { losses, lateness, is_stalled } = problems;
        for (cause, (leases, example)) in losses {
            let lost = "lost the lease of a running handler";
            let expired = "as no renewal was confirmed in time";
            let outage = self.outage.as_ref().map_or("the server is slow".into(), Error::to_string);
            let message = match cause {
                LossCause::Revoked => format!(
                    "{lost}: the server took the key away, for handler_timeout, lease_timeout or \
                     an operator"
                ),
                LossCause::Disconnected => format!("{lost}: {outage}"),
                LossCause::Expired if lateness > SUSPENDED_AFTER => format!(
                    "{lost}, {expired}: the worker did not run for {lateness:.1?}, so it was \
                     suspended or a handler blocks the runtime (use run_threads for such handlers)"
                ),
                LossCause::Expired => format!("{lost}, {expired}: {outage}"),
                LossCause::Overdue => "a handler still runs at the deadline of its lost lease: an \
                    async one is cancelled now, but a thread may overlap with the key's next worker"
                    .into(),
            };
            let key = &example.key;
            log::warn(&self.hello.queue, format_args!("{message} leases={leases} key={key:?}"));
        }
        is_stalled
    }
}

/// Tells handlers that their leases are lost, even if the worker's future is dropped.
impl Drop for Session {
    fn drop(&mut self) {
        self.shared.inbox().close(Instant::now());
    }
}

/// Passes a drain and then a cancel on to the inbox. Never returns.
async fn forward_stop<T>(stop: &Stop, shared: &Shared) -> T {
    stop.draining().await;
    shared.inbox().drain();
    shared.wake_session.notify_one();
    stop.cancelled().await;
    shared.inbox().cancel(Instant::now());
    shared.wake_session.notify_one();
    pending().await
}

async fn connect(
    client: &Client,
    queue: String,
    is_urgent: bool,
    avoid: Option<usize>,
) -> Result<Arc<Connection>, Error> {
    if client.address_count() == 1 {
        return client.connect_to_leader().await;
    }
    let locator = Locator::new(client.clone(), queue);
    match is_urgent {
        true => locator.connect_fastest(avoid).await,
        // A random shard's leader, so that workers are spread over the nodes.
        false => Ok(locator.connect(None).await?.connection),
    }
}

/// Without a `limit`, only the client's own timeouts apply.
async fn with_timeout<T>(
    limit: Option<Duration>,
    step: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let limit = limit.unwrap_or(LONGEST_DURATION);
    timeout(limit, step).await.unwrap_or_else(|_| {
        Err(Error::new(ErrorKind::TimedOut, format!("no server answered in {limit:?}")))
    })
}

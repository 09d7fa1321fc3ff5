//! A worker's streams to the server, from the first hello to the goodbye.
//!
//! When a stream breaks, handlers go on, and the next stream resumes their leases. The inbox's timers
//! run all the while, so handlers learn of a loss even if no server can be reached.

use std::{future::pending, pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use http::uri::PathAndQuery;
use keylane_core::limits::{LONGEST_DURATION, MIB, REQUEST_BYTES};
use prost::Message;
use tokio::time::{Instant, sleep, timeout};

use super::{
    Stop, Worker,
    desk::Desk,
    inbox::{Inbox, LONGEST_REPORT, Trouble},
    response::Response,
};
use crate::{
    Client, Error, ErrorKind,
    client::{
        backoff::Backoff,
        connection::Link,
        duplex::Duplex,
        locator::Locator,
        random_id, sleep_until,
        stream_size::{ASSUMED_BYTES, StreamSize},
    },
    proto as pb,
};

const PATH: PathAndQuery = PathAndQuery::from_static("/keylane.v1.WorkerService/Work");
/// While handlers have work left, their outcomes gather for this long between requests.
const REPORT_GAP: Duration = Duration::from_millis(1);
/// Requests are filled to this, which keeps them within the server's limits on size and entries.
const REPORT_BYTES: usize = MIB;
/// How long a goodbye waits for the server once no handler runs, and how long after a cancel.
const DRAIN_GRACE: Duration = Duration::from_secs(30);
const CANCEL_GRACE: Duration = Duration::from_secs(2);
/// While leases are held: the longest pause between tries, and the least that a dial or hello may take.
const RESUME_PAUSE: Duration = Duration::from_millis(250);
const RESUME_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a stream that is full waits for its confirmations before the next one takes over.
const FULL_STREAM_WAIT: Duration = Duration::from_millis(250);
/// A timer that is this late shows that the process was not running.
const LATE: Duration = Duration::from_millis(500);

type Stream = Duplex<pb::WorkRequest, Response>;

/// Why the worker has left a stream, or has not got one.
enum End {
    Goodbye,
    /// It was told to stop, and waits no longer.
    Stopped,
    /// A proxy would cut the stream if it carried more.
    Full(Link),
    Broken(Error),
}

pub(super) struct Session {
    worker: Worker,
    hello: pb::Hello,
    desk: Arc<Desk>,
    worker_id: Bytes,
    /// How many streams it has begun.
    streams: u64,
    size: StreamSize,
    backoff: Backoff,
    /// The place among the client's addresses of the node that was last tried.
    last_node: Option<usize>,
    /// Why there is no stream.
    outage: Option<Error>,
    /// The kind of outage that was last logged, so that each is logged once.
    logged: Option<ErrorKind>,
    /// When a worker that is stopping no longer waits for the server.
    give_up_at: Option<Instant>,
}

impl Session {
    pub fn new(worker: Worker, hello: pb::Hello, desk: Arc<Desk>) -> Self {
        Self {
            worker,
            hello,
            desk,
            worker_id: random_id(),
            streams: 0,
            size: StreamSize::default(),
            backoff: Backoff::default(),
            last_node: None,
            outage: None,
            logged: None,
            give_up_at: None,
        }
    }

    pub async fn run(mut self) -> Result<(), Error> {
        let (stop, desk) = (self.worker.stop.clone(), self.desk.clone());
        tokio::select! {
            biased;
            never = obey(&stop, &desk) => never,
            result = self.work() => result,
        }
    }

    async fn work(&mut self) -> Result<(), Error> {
        let refusal = self.keep_connected().await.err();
        self.desk.inbox().close(Instant::now());
        // Handlers whose leases were lost may still be running.
        loop {
            self.check(Instant::now());
            let next_check = {
                let inbox = self.desk.inbox();
                if !inbox.has_running() || inbox.is_cancelled() {
                    break;
                }
                inbox.next_check()
            };
            tokio::select! {
                () = self.desk.news.notified() => {}
                () = sleep_until(next_check) => {}
            }
        }
        match (refusal, self.desk.inbox().in_doubt()) {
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

    /// Returns when the worker has stopped, or the server refuses it for good.
    async fn keep_connected(&mut self) -> Result<(), Error> {
        let (mut pause, mut link) = (Duration::ZERO, None);
        loop {
            let (end, lasted) = match self.open(pause, link.take()).await {
                Ok((stream, first)) => {
                    let began = Instant::now();
                    (self.serve(stream, first).await, began.elapsed() >= RESUME_PAUSE)
                }
                Err(end) => (end, false),
            };
            let error = match end {
                End::Goodbye | End::Stopped => return Ok(()),
                End::Full(same) => {
                    self.size.filled();
                    self.desk.inbox().disconnect(Instant::now());
                    (pause, link) = (Duration::ZERO, Some(same));
                    continue;
                }
                End::Broken(error) => self.outage.insert(error).clone(),
            };
            let (is_draining, is_urgent) = {
                let (mut inbox, now) = (self.desk.inbox(), Instant::now());
                inbox.disconnect(now);
                (inbox.is_draining(), inbox.urgency(now).is_some())
            };
            if !error.is_retryable()
                && !matches!(error.kind(), ErrorKind::QueueNotFound | ErrorKind::Evicted)
            {
                return if is_draining { Ok(()) } else { Err(error) };
            }
            if !error.is_from_server() {
                self.size.cut();
            }
            pause = self.pause_after(&error, lasted);
            if is_urgent {
                pause = pause.min(RESUME_PAUSE);
            }
        }
    }

    /// A stream that has `lasted` is followed at once, and with no warning: proxies end such streams.
    fn pause_after(&mut self, error: &Error, lasted: bool) -> Duration {
        if lasted {
            self.backoff = Backoff::default();
            if error.is_outage() {
                tracing::debug!(queue = self.hello.queue, "reconnecting: {error}");
                return Duration::ZERO;
            }
        }
        if self.logged.replace(error.kind()) != Some(error.kind()) {
            tracing::warn!(queue = self.hello.queue, "cannot work, and will keep trying: {error}");
        }
        self.backoff.after(error)
    }

    /// Connects, unless there is a `link` already, and says hello.
    async fn open(
        &mut self,
        pause: Duration,
        link: Option<Link>,
    ) -> Result<(Stream, Response), End> {
        self.size.restart();
        let (client, queue) = (self.worker.client.clone(), self.hello.queue.clone());
        let patience = self.desk.inbox().urgency(Instant::now()).map(|it| it.max(RESUME_TIMEOUT));
        let avoided = self.last_node;
        let dialing = async {
            if let Some(link) = link {
                return Ok(link);
            }
            if !pause.is_zero() {
                sleep(pause).await;
            }
            within(patience, dial(&client, queue, patience.is_some(), avoided)).await
        };
        let link = self.while_offline(dialing, false).await?;

        (self.streams, self.last_node) = (self.streams + 1, Some(link.index));
        let leases = self.desk.inbox().resume(Instant::now());
        let resume = pb::Resume { worker_id: self.worker_id.clone(), stream: self.streams, leases };
        let hello = Some(pb::Hello { resume: Some(resume), ..self.hello.clone() });
        let request = pb::WorkRequest { hello, sequence: 1, ..Default::default() };
        let bytes = request.encoded_len();
        let opening = within(patience, Duplex::open(client, link, PATH, Some(request)));
        let opened = self.while_offline(opening, true).await;
        if matches!(opened, Err(End::Broken(_)))
            && (bytes > REQUEST_BYTES || (bytes > self.size.room().min(MIB) && patience.is_none()))
        {
            // So long a hello may never get through, and its leases have run out or will.
            self.desk.inbox().close(Instant::now());
            let message =
                format!("a hello that names {bytes} bytes of leases failed: lower max_inbox");
            return Err(End::Broken(Error::new(ErrorKind::Unavailable, message)));
        }
        let opened = opened?;
        let offset = self.size.wrote(bytes);
        self.size.answered(offset);
        Ok(opened)
    }

    /// Awaits a step of connecting, and sees to the timers meanwhile. Once the worker has `said_hello`,
    /// leases may be under way, and it does not hang up on them at once even if it is stopping.
    async fn while_offline<T>(
        &mut self,
        step: impl Future<Output = Result<T, Error>>,
        said_hello: bool,
    ) -> Result<T, End> {
        let (mut step, desk) = (pin!(step), self.desk.clone());
        loop {
            let now = Instant::now();
            self.check(now);
            let wake = {
                let inbox = desk.inbox();
                let patience = match inbox.can_resume() {
                    true => inbox.grace().clamp(CANCEL_GRACE, DRAIN_GRACE),
                    false if inbox.is_draining() && !said_hello => return Err(End::Stopped),
                    false => CANCEL_GRACE,
                };
                if self.gives_up(&inbox, patience, now) {
                    return Err(End::Stopped);
                }
                [inbox.next_check(), self.give_up_at]
            };
            tokio::select! {
                biased;
                result = &mut step => return result.map_err(End::Broken),
                () = desk.news.notified() => {}
                () = sleep_until(wake.into_iter().flatten().min()) => {}
            }
        }
    }

    /// Whether a worker that is stopping has waited long enough since its last handler returned.
    fn gives_up(&mut self, inbox: &Inbox, patience: Duration, now: Instant) -> bool {
        let at = match inbox.is_cancelled() {
            true => now + CANCEL_GRACE,
            false if inbox.is_draining() && !inbox.has_running() => now + patience,
            false => return false,
        };
        *self.give_up_at.insert(self.give_up_at.map_or(at, |earlier| earlier.min(at))) <= now
    }

    async fn serve(&mut self, mut stream: Stream, Response(mut first): Response) -> End {
        self.outage = None;
        if self.logged.take().is_some() {
            tracing::info!(queue = self.hello.queue, "connected to {}", stream.link().address);
        }
        // A server that names no grace has none.
        first.grace.get_or_insert_default();
        self.receive(first);
        let desk = self.desk.clone();
        let mut report_at = Instant::now();
        let mut leave_at = None;
        // A request whose confirmation will show how much the stream has carried: its sequence and end.
        let mut marker = None;
        // Each stream carries some reports, however long its hello was.
        let mut least_room = ASSUMED_BYTES;
        loop {
            let now = Instant::now();
            if self.check(now) {
                let message = format!("{} confirms nothing", stream.link().address);
                return End::Broken(Error::new(ErrorKind::TimedOut, message));
            }
            let (request, wake) = {
                let mut inbox = desk.inbox();
                let is_idle = !inbox.has_running() && !inbox.has_reports();
                if inbox.is_draining() && is_idle && inbox.is_confirmed() {
                    break;
                }
                if self.gives_up(&inbox, DRAIN_GRACE, now) {
                    let late = Error::new(ErrorKind::TimedOut, "the worker could not stop in time");
                    self.outage = Some(late);
                    return End::Stopped;
                }
                // Without a grace, leaving the stream would cost the leases just as a cut does.
                let room = if inbox.grace().is_zero() { usize::MAX } else { self.size.room() };
                let room = room.max(least_room).saturating_sub(LONGEST_REPORT).min(REPORT_BYTES);
                if room == 0 && inbox.has_reports() {
                    let at = *leave_at.get_or_insert(now + FULL_STREAM_WAIT);
                    if inbox.is_confirmed() || at <= now {
                        return End::Full(stream.link().clone());
                    }
                }
                let gathers = inbox.has_reports() && inbox.has_ready() && now < report_at;
                let request =
                    if gathers || room == 0 { None } else { inbox.take_request(room, now) };
                let more = (inbox.has_reports() && room > 0).then_some(report_at);
                (request, [inbox.next_check(), more, leave_at, self.give_up_at])
            };
            if let Some((request, bytes)) = request {
                let offset = self.size.wrote(bytes);
                marker.get_or_insert((request.sequence, offset));
                stream.send(request);
                (report_at, least_room) = (now + REPORT_GAP, 0);
            }
            tokio::select! {
                biased;
                response = stream.next() => {
                    let Response(response) = match response {
                        Ok(response) => response,
                        Err(error) => return End::Broken(error),
                    };
                    if let Some((_, offset)) = marker.take_if(|it| it.0 <= response.confirmed) {
                        self.size.answered(offset);
                    }
                    self.receive(response);
                }
                () = desk.news.notified() => {}
                () = sleep_until(wake.into_iter().flatten().min()) => {}
            }
        }
        // Everything is confirmed. Waiting for the end only lets the server see a goodbye, not a death.
        stream.close_sending();
        let _ = timeout(CANCEL_GRACE, async { while stream.next().await.is_ok() {} }).await;
        End::Goodbye
    }

    fn receive(&self, response: pb::WorkResponse) {
        let mut inbox = self.desk.inbox();
        let confirmed = inbox.receive(response, Instant::now());
        let has_ready = inbox.has_ready();
        drop(inbox);
        if has_ready {
            self.desk.work.notify_one();
        }
        if let (Some(hook), 1..) = (&self.worker.on_confirm, confirmed) {
            hook(confirmed);
        }
    }

    /// Runs the inbox's timers and logs what has gone wrong. True if the stream confirms nothing.
    fn check(&self, now: Instant) -> bool {
        let Some(trouble) = self.desk.inbox().check(now) else { return false };
        let Trouble { taken, disconnected, expired, overdue, lateness, is_stalled } = trouble;
        let outage = || self.outage.as_ref().map_or("the server is slow".into(), Error::to_string);
        let warn = |count: usize, key: &str, what: &str| {
            tracing::warn!(queue = self.hello.queue, leases = count, key, "{what}");
        };
        let lost = "lost the lease of a running handler";
        if let Some((count, lease)) = taken.0 {
            let cause =
                "the server took the key away, for handler_timeout, lease_timeout or an operator";
            warn(count, &lease.key, &format!("{lost}: {cause}"));
        }
        if let Some((count, lease)) = disconnected.0 {
            warn(count, &lease.key, &format!("{lost}: {}", outage()));
        }
        if let Some((count, lease)) = expired.0 {
            let cause = match lateness > LATE {
                true => format!(
                    "the worker did not run for {lateness:.1?}, so it was suspended or a handler \
                     blocks the runtime (use run_threads for such handlers)"
                ),
                false => outage(),
            };
            warn(
                count,
                &lease.key,
                &format!("{lost}, as no renewal was confirmed in time: {cause}"),
            );
        }
        if let Some((count, lease)) = overdue.0 {
            let what = "a handler still runs at the deadline of its lost lease: an async one is \
                        cancelled now, but a thread may overlap with the key's next worker";
            warn(count, &lease.key, what);
        }
        is_stalled
    }
}

/// Handlers learn that their leases are lost even if the worker is dropped.
impl Drop for Session {
    fn drop(&mut self) {
        self.desk.inbox().close(Instant::now());
    }
}

/// Passes the stages of a stop on to the inbox. It never returns.
async fn obey<T>(stop: &Stop, desk: &Desk) -> T {
    stop.draining().await;
    desk.inbox().drain();
    desk.news.notify_one();
    stop.cancelled().await;
    desk.inbox().cancel(Instant::now());
    desk.news.notify_one();
    pending().await
}

async fn dial(
    client: &Client,
    queue: String,
    is_urgent: bool,
    avoided: Option<usize>,
) -> Result<Link, Error> {
    if client.address_count() == 1 {
        return client.dial().await;
    }
    let locator = Locator::new(client.clone(), queue);
    match is_urgent {
        true => locator.dial_fastest(avoided).await,
        // Any shard's leader, so that workers spread over the nodes.
        false => Ok(locator.dial(None).await?.link),
    }
}

/// Without a `patience`, only the client's own timeouts apply.
async fn within<T>(
    patience: Option<Duration>,
    step: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let patience = patience.unwrap_or(LONGEST_DURATION);
    timeout(patience, step).await.unwrap_or_else(|_| {
        Err(Error::new(ErrorKind::TimedOut, format!("no server answered in {patience:?}")))
    })
}

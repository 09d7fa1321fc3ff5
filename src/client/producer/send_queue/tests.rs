//! A batch is never resent once the server may have forgotten that it stored it.

use keylane_core::limits::LONGEST_DURATION;

use super::*;
use crate::{Confirmation, Event, client::producer::options::Options};

const MINUTE: Duration = Duration::from_secs(60);

/// A queue that never gives up, and has written one event to a stream.
async fn written() -> (SendQueue, Confirmation, Instant) {
    let options = Options { delivery_timeout: LONGEST_DURATION, ..Options::new("q".into()) };
    let (accumulator, mut confirmation) = (Arc::new(Accumulator::new(options, None)), None);
    let on_placed = |batch: &_, at| confirmation = Some(Confirmation::new(Arc::clone(batch), at));
    accumulator.append(&[Event::new("a", "a1")], on_placed).await.unwrap();
    let (mut queue, now) = (SendQueue::new(accumulator, 0, 1, Vec::new()), Instant::now());
    assert!(sends_event(&mut queue, now));
    (queue, confirmation.unwrap(), now)
}

/// Does what the shard's task does when it has a new stream.
fn sends_event(queue: &mut SendQueue, now: Instant) -> bool {
    queue.expire(now);
    queue.next_request(1, now).is_some_and(|push| !push.events.is_empty())
}

#[tokio::test]
async fn unanswered_batch_fails_before_the_server_forgets_the_producer() {
    let (mut queue, confirmation, start) = written().await;
    for minutes in [1, 49] {
        queue.on_stream_end(true);
        assert!(sends_event(&mut queue, start + minutes * MINUTE));
    }
    queue.on_stream_end(true);
    assert_eq!(queue.next_timer(start), Some(start + 50 * MINUTE));
    assert!(!sends_event(&mut queue, start + 50 * MINUTE));
    let error = confirmation.await.unwrap_err();
    assert_eq!((error.kind(), error.fate_unknown()), (ErrorKind::TimedOut, true));
}

#[tokio::test]
async fn time_in_which_the_machine_was_suspended_counts() {
    let (mut queue, confirmation, start) = written().await;
    queue.on_stream_end(true);
    queue.in_flight[0].written_at.1 -= PRODUCER_MEMORY;
    assert!(!sends_event(&mut queue, start));
    assert!(confirmation.await.unwrap_err().fate_unknown());
}

#[tokio::test]
async fn batch_that_was_refused_is_resent_however_long_that_takes() {
    let (mut queue, confirmation, start) = written().await;
    queue.on_stream_end(false);
    assert!(sends_event(&mut queue, start + 600 * MINUTE));
    queue.on_stream_end(true);
    assert!(sends_event(&mut queue, start + 601 * MINUTE));
    assert!(!confirmation.is_ready());
}

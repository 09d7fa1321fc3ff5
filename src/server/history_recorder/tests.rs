use super::Minutes;
use crate::proto as pb;

#[test]
fn minutes_hold_what_happened_in_them_and_idle_ones_are_left_out() {
    let mut minutes = Minutes::default();
    let mut close = |pushed, acked| {
        let (mut queue, mut counters) = (pb::Queue::default(), pb::QueueCounters::default());
        (counters.pushed, counters.acked) = (pushed, acked);
        (queue.pending, queue.counters) = (pushed - acked, Some(counters));
        minutes
            .close(vec![queue])
            .pop()
            .map(|(_, minute)| (minute.pushed, minute.acked, minute.pending))
    };
    assert_eq!(close(10, 4), Some((10, 4, 6)));
    assert_eq!(close(10, 4), Some((0, 0, 6)));
    assert_eq!(close(15, 15), Some((5, 11, 0)));
    assert_eq!(close(15, 15), None);
    // The queue was deleted and made again.
    assert_eq!(close(3, 1), Some((3, 1, 2)));
}

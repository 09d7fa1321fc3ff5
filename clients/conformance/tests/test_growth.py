"""A producer and a worker go on while their queue gets more shards."""

from harness import numbered
from support import eventually

KEYS = [f"k{number}" for number in range(50)]


def test_growing_a_queue_disturbs_no_producer_and_no_worker(harness):
    harness.serve()
    events = numbered(1800, KEYS)
    producer, worker = harness.driver(), harness.driver().work()
    harness.wait_for_workers(worker)
    for start, shards in [(0, 2), (900, 6)]:
        producer.send_all(events[start : start + 300])
        producer.outcomes(start + 1)
        harness.admin.update_queue("q", {"shards": shards})
        producer.send_all(events[start + 300 : start + 600])
        eventually("the growth", lambda: harness.admin.queue("q").growth is None)
        # The producer still has the former number of shards.
        producer.send_all(events[start + 600 : start + 900])
    producer.close_producer()
    harness.assert_undisturbed(events)

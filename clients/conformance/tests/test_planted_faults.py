"""The suite's tests fail, for the right reason, with a driver that has a planted fault."""

import sys
from functools import partial
from pathlib import Path

import pytest
import test_batches
import test_emit
import test_handover
import test_producer
import test_worker
from harness import Harness

DRIVER = Path(__file__).resolve().parents[1] / "drivers/faulty_driver.py"

producing = test_producer.test_each_key_goes_to_its_shard_in_order
nacking = test_worker.test_a_nack_restarts_at_its_event_although_later_ones_were_sent_ahead
joining = test_worker.test_a_leased_key_waits_when_a_worker_joins_and_more_events_arrive
cut_off = partial(
    test_handover.test_a_worker_that_is_cut_off_tells_its_handlers_before_their_keys_move,
    fault="closed",
)
resending = test_emit.test_an_ack_that_was_sent_is_repeated_only_as_it_was
blaming = partial(
    test_batches.test_only_the_event_that_fails_its_batches_is_exhausted,
    outcome="error",
    per_key=True,
)
CASES = {
    "Reorders": (producing, "the stored events differ"),
    "Repeats": (producing, "the stored events differ"),
    "Loses": (producing, "the stored events differ"),
    "AcksFailures": (nacking, "the acked events differ"),
    "BlamesTheFirst": (blaming, "the states differ"),
    "AcksEarly": (joining, "two handlers overlap"),
    "HidesLosses": (cut_off, "two handlers overlap"),
    "EmitsTwice": (resending, "the emitted events differ"),
    "EmitsBackwards": (resending, "the emitted events differ"),
    "EmitsAfterFailure": (
        test_emit.test_a_failed_handler_emits_nothing,
        "the emitted events differ",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", CASES)
def test_a_planted_fault_is_found(fault):
    test, message = CASES[fault]
    program = [sys.executable, DRIVER, fault]
    with Harness(program) as harness, pytest.raises(AssertionError, match=message):
        test(harness)

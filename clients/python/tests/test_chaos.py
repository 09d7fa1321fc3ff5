"""With limits, bans, timeouts and kills all at once, every outcome of a producer is true."""

import contextlib
import os
import random

from support import by_key, eventually

import keylane


def test_every_outcome_is_true(keylane_server, client, admin):
    seed = int(os.environ.get("KEYLANE_TEST_SEED", random.getrandbits(32)))
    print("KEYLANE_TEST_SEED", seed)
    rng, keys, sent = random.Random(seed), "abcdef", []
    admin.create_queue("q", {"max_pending": 200, "max_pending_per_key": 30})
    faults = [
        lambda: admin.ban_key("q", rng.choice(keys), rng.choice([None, 0.1])),
        lambda: [admin.unban_key("q", key) for key in keys],
        lambda: admin.update_queue("q", {"max_pending": 200 + len(sent) // 2}),
        lambda: admin.update_queue("q", {"max_pending_per_key": 30 + len(sent) // 10}),
        keylane_server.restart,
    ]
    producer = client.producer("q", batch_events=9, buffer_bytes=200_000, delivery_timeout=0.4)

    def first_event_is_stored():
        n = len(sent)
        sent.append(("first", n, producer.send("first", n)))
        with contextlib.suppress(keylane.Error):
            return sent[-1][2].result()

    # The timeout is so short that a slow machine could otherwise store nothing.
    eventually("a stored event", first_event_is_stored)
    for n in range(len(sent), len(sent) + 3000):
        key = rng.choice(keys)
        sent.append((key, n, producer.send(key, n)))
        if rng.random() < 0.02:
            rng.choices(faults, [2, 4, 4, 4, 1])[0]()
    confirmed, unknown = {}, set()
    for _, n, confirmation in sent:
        try:
            confirmed[n] = confirmation.result().id
        except keylane.Error as error:
            unknown |= {n} if error.fate_unknown else set()
    producer.close()

    events = [(event.key, int(event.payload), event.id) for event in admin.peek("q")]
    assert 0 < len(confirmed) < len(sent)
    assert len({n for _, n, _ in events}) == len(events)
    assert {n: id for _, n, id in events if n not in unknown} == confirmed
    lanes = by_key([(key, n) for key, n, _ in events])
    assert all(lane == sorted(lane) for lane in lanes.values())

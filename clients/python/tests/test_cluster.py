"""Producers and workers follow a cluster's leader."""

from support import TIMEOUT, Workers, eventually, wait_until_empty

import keylane


def test_the_loss_of_each_node_in_turn_loses_and_repeats_nothing(cluster):
    members = ",".join(node.address for node in cluster)
    client, handled = keylane.Client(members), []

    def handle(event):
        handled.append(event.id)
        if int(event.state or 0) != event.json():
            raise keylane.Failure.give_up("out of order")
        event.set_state(b"%d" % (event.json() + 1))

    with Workers(members, False).running(handle), client.producer("q") as producer:
        for turn, node in enumerate(cluster):
            for n in range(turn * 2000, (turn + 1) * 2000):
                sent = producer.send(f"k{n % 10}", n // 10)
                if n % 2000 == 1000:
                    eventually("progress", lambda turn=turn: len(handled) > turn * 2000)
                    node.kill()
            sent.result(TIMEOUT)
            node.restart()
        wait_until_empty(client)
    assert [client.admin().key("q", f"k{n}").state for n in range(10)] == [b"600"] * 10

"""Webhooks per account: each account's calls arrive in order, and one that fails delays no other.

Run `keylane serve`, then this. It starts a receiver of its own, which refuses one call at first.
"""

import http.client
import http.server
import json
import threading
import uuid

import keylane

ACCOUNTS, CALLS = ["acme", "globex", "initech"], 3
received: dict[str, list[int]] = {account: [] for account in ACCOUNTS}
stop = keylane.Stop()


class Receiver(http.server.BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        account = self.path.lstrip("/")
        invoice = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["invoice"]
        busy = (account, invoice, self.headers["Attempt"]) == ("acme", 1, "1")
        if not busy:
            received[account].append(invoice)
        if sum(map(len, received.values())) == len(ACCOUNTS) * CALLS:
            stop.drain()
        self.send_response(503 if busy else 204)
        self.end_headers()


receiver = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Receiver)
threading.Thread(target=receiver.serve_forever, daemon=True).start()


def deliver(event: keylane.Delivery) -> None:
    connection = http.client.HTTPConnection("127.0.0.1", receiver.server_port, timeout=10)
    # Delivery is at least once: the id lets a receiver drop a repeat.
    headers = {"Idempotency-Key": str(event.id), "Attempt": str(event.attempt)}
    connection.request("POST", f"/{event.key}", event.payload, headers)
    status = connection.getresponse().status
    connection.close()
    if status >= 500:
        raise keylane.Failure(f"the receiver answered {status}", retry_in=0.2)
    if status >= 400:
        raise keylane.Failure.give_up(f"the receiver answered {status}")


client, queue = keylane.Client(), f"webhooks-{uuid.uuid4().hex[:8]}"
with client.producer(queue) as producer:
    for invoice in range(CALLS):
        for account in ACCOUNTS:
            producer.send(account, {"invoice": invoice})

client.worker(queue, stop=stop).run(deliver)
client.admin().delete_queue(queue)
print(received)

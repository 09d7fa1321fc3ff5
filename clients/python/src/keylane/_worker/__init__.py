"""The worker.

An event passes through these modules in order:

1. `inbox` receives it under a `lease`, and decides when it may start.
2. `session` hands it out as part of a `Call`.
3. `threads` or `aio` runs the handler, and returns the `Call` to the session.
4. `inbox` sends the ack, and `unconfirmed` tracks that until the server confirms it.
"""

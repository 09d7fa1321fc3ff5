"""The producer.

An event passes through these modules in order:

1. `producer` has the public `send`, for threads and for asyncio.
2. `sender` serializes it, has `encoding` encode it, and later reports its outcome.
3. `partitioner` picks its shard.
4. `send_queue` adds it to a `block` and then to a batch, which it resends until the server answers.
"""

"""The producer.

An event passes through these modules in order:

1. `producer` has the public `send`, for threads and for asyncio.
2. `sender` serializes the event, buffers it, and later reports its outcome.
3. `partitioner` picks its shard.
4. `send_queue` puts it in a batch, and resends that until the server answers.
"""

"""The admin clients, for threads and for asyncio."""

"""The protocol's messages. The `_pb2` modules are written by generate.py."""

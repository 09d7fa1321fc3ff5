"""A descriptor pool of our own, so that a program may also load its own stubs of the protocol."""

from typing import Any

from google.protobuf import descriptor_pool, duration_pb2, message_factory, timestamp_pb2
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

_POOL = descriptor_pool.DescriptorPool()
_POOL.AddSerializedFile(duration_pb2.DESCRIPTOR.serialized_pb)
_POOL.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)


def define(module: dict[str, Any], encoded_file: bytes) -> None:
    """Gives a module the names that protoc's module for the same file would have."""
    file = module["DESCRIPTOR"] = _POOL.AddSerializedFile(encoded_file)
    for name, message in file.message_types_by_name.items():
        module[name] = message_factory.GetMessageClass(message)
    for name, enum in file.enum_types_by_name.items():
        module[name] = EnumTypeWrapper(enum)
        module.update((value.name, value.number) for value in enum.values)

# Written by generate.py from proto/keylane/v1/error.proto. Do not edit.
# ruff: noqa
# fmt: off
from .pool import define

define(
    globals(),
    b'\n\x16keylane/v1/error.proto\x12\nkeylane.v1\x1a\x1egoogle/protobuf/duration.p'
    b'roto"\x88\x01\n\x05Error\x12)\n\x04code\x18\x01 \x01(\x0e2\x15.keylane.v1.ErrorCodeR\x04code\x12\x18\n\x07mes'
    b'sage\x18\x02 \x01(\tR\x07message\x12:\n\x0bretry_after\x18\x03 \x01(\x0b2\x19.google.protobuf.Durat'
    b'ionR\nretryAfter*\xc6\x03\n\tErrorCode\x12\x1a\n\x16ERROR_CODE_UNSPECIFIED\x10\x00\x12\x16\n\x12ERR'
    b'OR_CODE_INVALID\x10\x01\x12\x1e\n\x1aERROR_CODE_QUEUE_NOT_FOUND\x10\x02\x12\x1b\n\x17ERROR_CODE_'
    b'QUEUE_EXISTS\x10\x03\x12\x19\n\x15ERROR_CODE_QUEUE_FULL\x10\x04\x12\x17\n\x13ERROR_CODE_KEY_FULL'
    b'\x10\x05\x12\x19\n\x15ERROR_CODE_KEY_BANNED\x10\x06\x12\x1d\n\x19ERROR_CODE_BEHIND_REFUSED\x10\x07\x12\x1e\n\x1a'
    b'ERROR_CODE_OUT_OF_SEQUENCE\x10\x08\x12\x1a\n\x16ERROR_CODE_SERVER_FULL\x10\t\x12\x1a\n\x16ERRO'
    b'R_CODE_UNAVAILABLE\x10\n\x12\x18\n\x14ERROR_CODE_NOT_FOUND\x10\x0b\x12\x16\n\x12ERROR_CODE_EVI'
    b'CTED\x10\x0c\x12\x16\n\x12ERROR_CODE_DAMAGED\x10\r\x12\x1e\n\x1aERROR_CODE_UNAUTHENTICATED\x10\x0e\x12\x18'
    b'\n\x14ERROR_CODE_FORBIDDEN\x10\x0fb\x06proto3'
)

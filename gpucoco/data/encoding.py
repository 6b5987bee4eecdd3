"""msgspec's encoders, called so that running out of memory raises MemoryError.

Their `encode` crashes the process when it cannot grow its output. `encode_into` does not.
"""

from typing import Any

import msgspec


def to_json(value: Any) -> bytearray:
    output = bytearray()
    msgspec.json.Encoder().encode_into(value, output)
    return output


def to_msgpack(value: Any) -> bytearray:
    output = bytearray()
    msgspec.msgpack.Encoder().encode_into(value, output)
    return output

"""A stream carries one request and one reply, each a 4-byte big-endian length and then that many bytes."""

import asyncio
import struct

from commonweight.errors import ProtocolError

LENGTH = struct.Struct(">I")


def frame(data: bytes) -> bytes:
    return LENGTH.pack(len(data)) + data


async def read_frame(reader: asyncio.StreamReader, max_bytes: int) -> bytes:
    (length,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
    return await read_bounded(reader, length, max_bytes)


async def read_bounded(reader: asyncio.StreamReader, length: int, max_bytes: int) -> bytes:
    if length > max_bytes:
        raise ProtocolError(f"The peer sent a message of {length} bytes, where at most {max_bytes} are allowed.")
    return await reader.readexactly(length)

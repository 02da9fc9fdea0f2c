"""A stream carries one request and one reply, each a 4-byte big-endian length and then that many bytes."""

import asyncio
import struct

from commonweight.errors import ProtocolError

_LENGTH = struct.Struct(">I")


async def read_frame(reader: asyncio.StreamReader, max_bytes: int) -> bytes:
    (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
    if length > max_bytes:
        raise ProtocolError(f"The peer sent a message of {length} bytes, where at most {max_bytes} are allowed.")
    return await reader.readexactly(length)


async def write_frame(writer: asyncio.StreamWriter, data: bytes) -> None:
    writer.write(_LENGTH.pack(len(data)) + data)
    await writer.drain()

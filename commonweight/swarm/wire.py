"""Encodes our frames, and as much of protobuf and of binary multiaddrs as p2pd, its relay and its DHT need."""

import asyncio
import struct
from typing import TypeVar

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from multiaddr import Multiaddr

from commonweight.errors import ProtocolError

T = TypeVar("T", int, bytes)

MAX_ADDRESS_CHARACTERS = 400
LENGTH = struct.Struct(">I")  # of a frame


def varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def delimited(data: bytes) -> bytes:
    return varint(len(data)) + data


async def read_delimited(reader: asyncio.StreamReader, max_bytes: int) -> bytes:
    length = 0
    for shift in range(0, 35, 7):
        (byte,) = await reader.readexactly(1)
        length |= (byte & 0x7F) << shift
        if byte < 0x80:
            return await read_bounded(reader, length, max_bytes)
    raise ProtocolError("The peer sent a length that does not end.")


def field(number: int, value: int | bytes) -> bytes:
    """Encode one field of a protobuf message. A message is its fields joined."""
    return varint(number << 3) + varint(value) if isinstance(value, int) else varint(number << 3 | 2) + delimited(value)


def read_fields(message: bytes, number: int, kind: type[T]) -> list[T]:
    """Return the values of field `number` in a protobuf message, leaving out any that are not of `kind`."""
    try:
        fields = UnknownFieldSet(Empty.FromString(message))
    except DecodeError:
        raise ProtocolError("The peer sent a malformed protobuf message.") from None
    found = (fields[index] for index in range(len(fields)))
    return [each.data for each in found if each.field_number == number and isinstance(each.data, kind)]


def pack_address(text: str) -> bytes:
    packed: bytes = Multiaddr(text).to_bytes()
    return packed


def unpack_address(packed: bytes) -> str:
    """Decode a binary multiaddr. Returns an empty string if it is malformed or too long."""
    try:
        return str(Multiaddr(packed)) if len(packed) <= MAX_ADDRESS_CHARACTERS else ""
    except Exception:  # its codecs raise many types
        return ""


def frame(data: bytes) -> bytes:
    return LENGTH.pack(len(data)) + data


async def read_frame(reader: asyncio.StreamReader, max_bytes: int) -> bytes:
    (length,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
    return await read_bounded(reader, length, max_bytes)


async def read_bounded(reader: asyncio.StreamReader, length: int, max_bytes: int) -> bytes:
    if length > max_bytes:
        raise ProtocolError(f"The peer sent a message of {length} bytes, where at most {max_bytes} are allowed.")
    return await reader.readexactly(length)

"""What the targets share."""

from collections.abc import Callable
from typing import NamedTuple

import msgspec

from commonweight.errors import ProtocolError
from commonweight.protocol.envelope import VERSION
from commonweight.protocol.ids import Identity, cid_bytes
from fuzz.samples import INVITE, KEY


class Target(NamedTuple):
    name: str
    check: Callable[[bytes], None]
    seed: bytes


def envelope(kind: int, body: bytes, key: Identity = KEY) -> bytes:
    """Signs any bytes, which `sign` would not."""
    tag = bytes([VERSION, kind])
    return tag + key.public_key + key.sign(b"commonweight" + tag + cid_bytes(INVITE.run) + body) + body


def unpack(data: bytes, shape: type):
    """For inputs of several parts."""
    try:
        return msgspec.msgpack.decode(data, type=shape)
    except (ValueError, TypeError, RecursionError):
        raise ProtocolError("The input does not have this target's parts.") from None

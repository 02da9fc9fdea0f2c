"""What an entry peer does for those who come to it: tells them whether they can be dialled, and arranges meetings.

A meeting turns a relayed connection into a direct one before it is made. If the caller can be dialled, the other peer
dials it. If both listen behind NAT, the other peer sends one packet towards the caller, after which its router lets
the caller in. Every address here is one that the entry peer has itself seen a connection come from.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, NamedTuple, Protocol, TypeVar

import msgspec
from msgspec import Meta, Struct

from commonweight.errors import ProtocolError, UnreachableError, UsageError
from commonweight.protocol.ids import PeerId
from commonweight.swarm.addresses import Endpoint, endpoint_of
from commonweight.swarm.dialing import answers
from commonweight.swarm.inbound import caller_address
from commonweight.swarm.wire import MAX_ADDRESS_CHARACTERS, unpack_address

ENTRY_PROTOCOL = "/commonweight/entry"
PUNCH_PROTOCOL = "/commonweight/punch"
MAX_MESSAGE_BYTES = 1 << 10
MAX_PORTS = 4
MAX_VISITORS = 16384
DIAL_BACK_TIMEOUT_S = 3

_PUNCH_TIMEOUT_S = 5

T = TypeVar("T")
Ports = Annotated[list[Annotated[int, Meta(ge=1, le=65535)]], Meta(max_length=MAX_PORTS)]
Location = Annotated[str, Meta(max_length=MAX_ADDRESS_CHARACTERS)]


class Call(Protocol):
    async def __call__(
        self, peer: PeerId, protocol: str, request: bytes, *, max_reply_bytes: int, timeout_s: float
    ) -> bytes: ...


class CheckIn(Struct, frozen=True, tag=True):
    """Answered with `Seen`. `ports` are those that the peer listens on."""

    ports: Ports


class Seen(Struct, frozen=True):
    """`open_at` is where the peer could be dialled. A `bootstrap` peer is also a relay and a server of the DHT."""

    open_at: Location | None
    bootstrap: bool


class Meet(Struct, frozen=True, tag=True):
    """Answered with `Meeting`."""

    peer: PeerId


class Meeting(Struct, frozen=True):
    present: bool
    hole: Location | None = None


class Punch(Struct, frozen=True):
    """From an entry peer: `peer` wants a connection. Answered with whether a hole was punched."""

    peer: PeerId
    at: Location
    is_open: bool


class _Visitor(NamedTuple):
    source: Endpoint
    open_at: Endpoint | None


class Reception:
    def __init__(self, call: Call, is_connected: Callable[[PeerId], Awaitable[bool]], bootstrap: bool) -> None:
        self._bootstrap = bootstrap
        self._is_connected = is_connected
        self._call = call
        self._visitors: dict[PeerId, _Visitor] = {}  # those who listen

    async def answer(self, peer: PeerId, request: bytes) -> bytes:
        message: CheckIn | Meet = decode(request, CheckIn | Meet)  # type: ignore[arg-type]
        if isinstance(message, CheckIn):
            return msgspec.msgpack.encode(await self._check_in(peer, message.ports))
        try:
            return msgspec.msgpack.encode(await self._meet(peer, message.peer))
        except UnreachableError:  # our own p2pd is restarting
            return msgspec.msgpack.encode(Meeting(present=False))

    async def _check_in(self, peer: PeerId, ports: list[int]) -> Seen:
        source = ip_endpoint(unpack_address(caller_address.get())) if ports else None
        if not source:
            self._visitors.pop(peer, None)
            return Seen(None, self._bootstrap)
        candidates = [source._replace(port=port) for port in ports]
        answered = await asyncio.gather(*(answers(candidate, DIAL_BACK_TIMEOUT_S) for candidate in candidates))
        open_at = candidates[answered.index(True)] if any(answered) else None
        self._visitors.pop(peer, None)
        self._visitors[peer] = _Visitor(source, open_at)
        if len(self._visitors) > MAX_VISITORS:
            del self._visitors[next(iter(self._visitors))]
        return Seen(open_at and str(open_at), self._bootstrap)

    async def _meet(self, caller: PeerId, peer: PeerId) -> Meeting:
        if not await self._is_connected(peer):
            return Meeting(present=False)
        ours, theirs = self._visitors.get(caller), self._visitors.get(peer)
        if ours and (ours.open_at or theirs):
            with suppress(UnreachableError, ProtocolError):
                punch = Punch(caller, str(ours.open_at or ours.source), is_open=bool(ours.open_at))
                if await ask(self._call, peer, PUNCH_PROTOCOL, punch, bool, _PUNCH_TIMEOUT_S) and theirs:
                    return Meeting(present=True, hole=str(theirs.source))
        return Meeting(present=True)


def ip_endpoint(location: str | None) -> Endpoint | None:
    """None unless `location` is exactly an IP address and a port, which that of a relayed connection is not."""
    with suppress(UsageError):
        endpoint = endpoint_of(location or "")
        if str(endpoint) == location and endpoint.is_dialable and not endpoint.is_named:
            return endpoint
    return None


async def ask(call: Call, peer: PeerId, protocol: str, request: Struct, reply: type[T], timeout_s: float) -> T:
    data = msgspec.msgpack.encode(request)
    return decode(await call(peer, protocol, data, max_reply_bytes=MAX_MESSAGE_BYTES, timeout_s=timeout_s), reply)


def decode(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ProtocolError(f"A message of the entry protocol is malformed: {error}.") from None

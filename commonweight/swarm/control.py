"""A client for p2pd's control protocol: protobuf messages behind varint lengths, on a Unix socket.

Each request has its own connection, so cancelling one disturbs no other. Every failure is an `UnreachableError`.
"""

import asyncio
import functools
import importlib.util
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import base58
from multiaddr import Multiaddr

from commonweight.errors import CommonweightError, UnreachableError
from commonweight.protocol.ids import Cid, PeerId, cid_bytes
from commonweight.swarm.addresses import peer_from_bytes

Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def hivemind_file(name: str) -> Path:
    """Found without importing hivemind, which takes seconds and brings in torch."""
    spec = importlib.util.find_spec("hivemind")
    if not spec or not spec.origin or not (path := Path(spec.origin).parent / name).exists():
        raise CommonweightError(f"hivemind's {name} is missing; reinstall Commonweight with its dependencies.")
    return path


@functools.cache
def _messages() -> ModuleType:
    spec = importlib.util.spec_from_file_location("p2pd_pb2", hivemind_file("proto/p2pd_pb2.py"))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Control:
    def __init__(self, socket_path: Path) -> None:
        self.socket_path = socket_path

    @asynccontextmanager
    async def lifeline(self) -> AsyncIterator[None]:
        """p2pd exits when this connection closes, which the kernel sees to even if we are killed."""
        async with self._request("PERSISTENT_CONN_UPGRADE"):
            yield

    async def own_addresses(self) -> list[str]:
        async with self._request("IDENTIFY") as (response, _):
            return [str(Multiaddr(address)) for address in response.identify.addrs]

    async def connect(self, peer: PeerId, address: str, timeout_s: int) -> None:
        location = Multiaddr(address.removesuffix(f"/p2p/{peer}")).to_bytes()
        connect = {"peer": base58.b58decode(peer), "addrs": [location], "timeout": timeout_s}
        async with self._request("CONNECT", connect=connect):
            pass

    async def connected(self) -> list[PeerId]:
        async with self._request("LIST_PEERS") as (response, _):
            return sorted({peer for info in response.peers if (peer := peer_from_bytes(info.id))})

    async def add_handler(self, protocol: str, socket_path: Path) -> None:
        """Have p2pd connect to `socket_path` for each inbound stream. Adding one twice does no harm."""
        handler = {"addr": _unix_address(socket_path), "proto": [protocol], "balanced": True}
        async with self._request("STREAM_HANDLER", streamHandler=handler):
            pass

    async def withdraw(self, protocol: str) -> None:
        """Stop offering a protocol that is built into p2pd, by replacing its handler and removing the replacement."""
        nowhere = self.socket_path.with_name("nowhere")
        await self.add_handler(protocol, nowhere)
        handler = {"addr": _unix_address(nowhere), "proto": [protocol]}
        async with self._request("REMOVE_STREAM_HANDLER", removeStreamHandler=handler):
            pass

    @asynccontextmanager
    async def stream(self, peer: PeerId, protocol: str, timeout_s: float) -> AsyncIterator[Stream]:
        opening = {"peer": base58.b58decode(peer), "proto": [protocol], "timeout": math.ceil(timeout_s)}
        async with self._request("STREAM_OPEN", streamOpen=opening) as (_, stream):
            yield stream

    async def provide(self, key: Cid, timeout_s: int) -> None:
        async with self._request("DHT", dht={"type": "PROVIDE", "cid": cid_bytes(key), "timeout": timeout_s}):
            pass

    async def providers(self, key: Cid, count: int, timeout_s: int) -> list[PeerId]:
        query = {"type": "FIND_PROVIDERS", "cid": cid_bytes(key), "count": count, "timeout": timeout_s}
        found = set()
        async with self._request("DHT", dht=query) as (_, (reader, _)):
            while (item := await _read_message(reader, "DHTResponse")).type != item.END:
                found.add(peer_from_bytes(item.peer.id))
        return [peer for peer in found if peer]

    @asynccontextmanager
    async def _request(self, kind: str, **fields: object) -> AsyncIterator[tuple[Any, Stream]]:
        request = _messages().Request(type=kind, **fields).SerializeToString()
        try:
            reader, writer = await asyncio.open_unix_connection(self.socket_path)
        except OSError as error:
            raise UnreachableError(f"our network process is not answering ({error.strerror})") from None
        try:
            writer.write(varint(len(request)) + request)
            response = await _read_message(reader, "Response")
            if response.type != response.OK:
                raise UnreachableError(_summary(response.error.msg))
            yield response, (reader, writer)
        except (OSError, asyncio.IncompleteReadError):
            raise UnreachableError("the stream closed early") from None
        finally:
            writer.transport.abort()


async def read_caller(reader: asyncio.StreamReader) -> PeerId | None:
    """p2pd starts each inbound stream by naming the peer that it authenticated."""
    return peer_from_bytes((await _read_message(reader, "StreamInfo")).peer)


async def read_delimited(reader: asyncio.StreamReader) -> bytes:
    """Unbounded, so only for what our own p2pd writes."""
    length = shift = 0
    while True:
        (byte,) = await reader.readexactly(1)
        length |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            return await reader.readexactly(length)


async def _read_message(reader: asyncio.StreamReader, kind: str) -> Any:
    return getattr(_messages(), kind).FromString(await read_delimited(reader))


def varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def _unix_address(path: Path) -> bytes:
    unix_code, name = 400, bytes(path)
    return varint(unix_code) + varint(len(name)) + name


def _summary(message: str | bytes) -> str:
    """Go nests its errors, one line for each address tried, and puts the cause last. Peers can write parts of them."""
    text = message if isinstance(message, str) else message.decode(errors="replace")
    return text.strip().rpartition("\n")[2].strip(" *")[-300:]

"""This process as a libp2p peer: calls, handlers and the DHT, on a p2pd that is replaced whenever it dies."""

import asyncio
import logging
import os
import tempfile
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Self

from commonweight.errors import CommonweightError, UnreachableError, UsageError
from commonweight.protocol.ids import Cid, Identity, PeerId
from commonweight.swarm.addresses import check_announce_address, check_listen_address, endpoint_of, peer_of
from commonweight.swarm.control import Control
from commonweight.swarm.daemon import START_TIMEOUT_S, daemon_flags, pick_ports, running_daemon
from commonweight.swarm.framing import read_frame, write_frame
from commonweight.swarm.inbound import Handler, Inbound
from commonweight.swarm.relay import RELAY_ENVIRONMENT, RELAY_FLAGS, RELAY_PROTOCOL, has_our_limits

CONNECT_TIMEOUT_S = 15
DHT_TIMEOUT_S = 10
MAX_PROVIDERS = 64
MAX_ADDRESSES = 8
MAX_INTRODUCED = 1024
ENTRY_CHECK_S = 1.0
FIRST_RETRY_S = 0.25
MAX_RETRY_S = 5.0
MAX_PROVIDE_INTERVAL_S = 120.0

_RELAY_STARTS = 30
_MAX_TEMP_PATH_BYTES = 64  # a Unix socket's whole path must fit in 104

log = logging.getLogger(__name__)


class Swarm:
    """With nothing to `listen` on, it only dials out, and uses the DHT without being part of it."""

    def __init__(
        self,
        identity: Identity,
        *,
        listen: Sequence[str] = (),
        announce: Sequence[str] = (),
        entry_peers: Sequence[str] = (),
        relay: bool = False,
    ) -> None:
        for address in listen:
            check_listen_address(address)
        for address in announce:
            check_announce_address(address)
        self.peer_id: PeerId = identity.peer_id
        self.listening = list(listen)
        self._identity = identity
        self._announce = list(announce)
        self._relay = relay and bool(listen)
        self._entry_peers: dict[PeerId, list[str]] = {}
        for address in entry_peers:
            if (peer := peer_of(address)) != self.peer_id:
                self._entry_peers.setdefault(peer, []).append(address)
        self._missing_entry_peers = set(self._entry_peers)
        self._introduced: dict[PeerId, list[str]] = {}
        self._handlers: dict[str, Path] = {}
        self._provide_now: dict[Cid, asyncio.Event] = {}
        self._inbound = Inbound()
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        self.listening = pick_ports(self.listening)
        async with AsyncExitStack() as stack:
            parent = None if len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH_BYTES else "/tmp"
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="commonweight-", dir=parent)))
            self._control = Control(self._folder / "control")
            self._daemon = await stack.enter_async_context(AsyncExitStack())
            stack.push_async_callback(self._inbound.close)  # before p2pd stops, which carries the last replies
            process = await self._start_daemon()
            stack.push_async_callback(self._stop_tasks)
            self._spawn(self._supervise(process))
            for peer in self._entry_peers:
                self._spawn(self._stay_connected(peer))
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def addresses(self) -> list[str]:
        """Where others can dial us, with a wildcard host spelled out for each interface."""
        addresses = self._announce or self.listening
        if not all(endpoint_of(address).is_dialable for address in addresses):
            async with _reaching("our network process", CONNECT_TIMEOUT_S):
                addresses = [address for address in await self._control.own_addresses() if "/tcp/" in address]
        return [f"{address}/p2p/{self.peer_id}" for address in addresses]

    async def serve(self, protocol: str, handler: Handler, *, max_request_bytes: int) -> None:
        socket_path = self._handlers.setdefault(protocol, self._folder / str(len(self._handlers)))
        await self._inbound.listen(socket_path, handler, max_request_bytes)
        with suppress(UnreachableError):  # p2pd has died, and the next one will be told
            await self._control.add_handler(protocol, socket_path)

    async def call(
        self,
        peer: PeerId,
        protocol: str,
        request: bytes,
        *,
        max_reply_bytes: int,
        timeout_s: float,
        expected_bytes: int = 0,
    ) -> bytes:
        """Raises `UnreachableError` if no whole reply comes in time, and `ProtocolError` if it is too large."""
        async with _reaching(peer, timeout_s):
            if peer in self._missing_entry_peers:
                await self._dial_entry_peer(peer)
            elif peer in self._introduced:
                await self._dial_any(peer, self._introduced[peer])
            async with self._control.stream(peer, protocol, timeout_s) as (reader, writer):
                await write_frame(writer, request)
                return await read_frame(reader, max_reply_bytes)

    def introduce(self, peer: PeerId, addresses: Sequence[str]) -> None:
        """Remember where `peer` is said to be, for `call`. Malformed addresses are left out."""
        usable = []
        for address in addresses[:MAX_ADDRESSES]:
            with suppress(UsageError):
                if peer_of(address) == peer:
                    usable.append(address)
        if usable:
            self._introduced.pop(peer, None)
            self._introduced[peer] = usable
            if len(self._introduced) > MAX_INTRODUCED:
                del self._introduced[next(iter(self._introduced))]

    async def connect(self, address: str) -> None:
        async with _reaching(address, CONNECT_TIMEOUT_S):
            await self._dial(address)
        self._provide_again()

    async def connected(self) -> list[PeerId]:
        try:
            return await self._control.connected()
        except UnreachableError:
            return []

    async def provide(self, key: Cid) -> None:
        """Announce `key` from now on. A peer that only dials out announces nothing, as nobody could call it."""
        if self.listening and key not in self._provide_now:
            self._provide_now[key] = asyncio.Event()
            self._spawn(self._keep_providing(key))

    async def providers(self, key: Cid) -> list[PeerId]:
        """Other peers that have announced `key`. Anyone may, and they may have left since."""
        try:
            found = await self._control.providers(key, MAX_PROVIDERS, DHT_TIMEOUT_S)
        except UnreachableError:
            return []
        return [peer for peer in found if peer != self.peer_id]

    async def _start_daemon(self) -> asyncio.subprocess.Process:
        flags = daemon_flags(self.listening, self._announce)
        process = await (self._start_relay(flags) if self._relay else self._run_daemon(flags, {}))
        async with _reaching("our network process", CONNECT_TIMEOUT_S):
            if not self._relay:
                await self._control.withdraw(RELAY_PROTOCOL)  # p2pd runs a small relay whatever its flags say
            for protocol, socket_path in list(self._handlers.items()):
                await self._control.add_handler(protocol, socket_path)
        return process

    async def _start_relay(self, flags: list[str]) -> asyncio.subprocess.Process:
        for _ in range(_RELAY_STARTS):
            await self._daemon.aclose()
            process = await self._run_daemon([*flags, *RELAY_FLAGS], RELAY_ENVIRONMENT)
            with suppress(UnreachableError):
                async with _reaching("our relay", START_TIMEOUT_S):
                    if await has_our_limits(self.peer_id, self.listening[0], self._folder):
                        return process
        log.warning("This relay may end each circuit after 128 KiB; restart it if peers depend on it.")
        return process

    async def _run_daemon(self, flags: list[str], environment: dict[str, str]) -> asyncio.subprocess.Process:
        return await self._daemon.enter_async_context(running_daemon(self._control, self._identity, flags, environment))

    async def _supervise(self, process: asyncio.subprocess.Process) -> None:
        while True:
            log.warning("The network process (p2pd) ended with status %d; restarting it.", await process.wait())
            self._missing_entry_peers.update(self._entry_peers)
            delay_s = FIRST_RETRY_S
            while True:
                await self._daemon.aclose()
                await asyncio.sleep(delay_s)
                try:
                    pick_ports(self.listening)
                    process = await self._start_daemon()
                    break
                except CommonweightError as error:
                    log.warning("%s Trying again.", error)
                    delay_s = min(2 * delay_s, MAX_RETRY_S)
            self._provide_again()

    async def _stay_connected(self, peer: PeerId) -> None:
        delay_s = FIRST_RETRY_S
        while True:
            if peer in self._missing_entry_peers or peer not in await self.connected():
                self._missing_entry_peers.add(peer)
                try:
                    async with _reaching(peer, CONNECT_TIMEOUT_S):
                        await self._dial_entry_peer(peer)
                except UnreachableError as error:
                    log.debug("%s", error)
                    await asyncio.sleep(delay_s)
                    delay_s = min(1.5 * delay_s, MAX_RETRY_S)
                    continue
            delay_s = FIRST_RETRY_S
            await asyncio.sleep(ENTRY_CHECK_S)

    async def _dial_entry_peer(self, peer: PeerId) -> None:
        await self._dial_any(peer, self._entry_peers[peer])
        self._missing_entry_peers.discard(peer)
        self._provide_again()

    async def _dial_any(self, peer: PeerId, addresses: Sequence[str]) -> None:
        if peer not in await self._control.connected():
            # All at once, so that an address that swallows packets doesn't hide one that works.
            dials = [asyncio.create_task(self._dial(address)) for address in addresses]
            try:
                for count, dial in enumerate(asyncio.as_completed(dials), 1):
                    try:
                        await dial
                        break
                    except UnreachableError:
                        if count == len(dials):
                            raise
            finally:
                await _cancel(dials)

    async def _dial(self, address: str) -> None:
        # p2pd shuns an address for up to five minutes after failed dials, so it gets only those that answer.
        peer, endpoint = peer_of(address), endpoint_of(address)
        try:
            _, writer = await asyncio.open_connection(endpoint.host, endpoint.port)
        except (OSError, UnicodeError):
            raise UnreachableError(f"nothing answers at {endpoint}") from None
        writer.close()
        await self._control.connect(peer, address, CONNECT_TIMEOUT_S)

    async def _keep_providing(self, key: Cid) -> None:
        # Often at first: a new peer enters the routing table a moment after it connects, and p2pd doesn't say when.
        now, interval_s = self._provide_now[key], FIRST_RETRY_S
        while True:
            now.clear()
            with suppress(UnreachableError):
                await self._control.provide(key, DHT_TIMEOUT_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(interval_s):
                    await now.wait()
            interval_s = FIRST_RETRY_S if now.is_set() else min(2 * interval_s, MAX_PROVIDE_INTERVAL_S)

    def _provide_again(self) -> None:
        for event in self._provide_now.values():
            event.set()

    def _spawn(self, job: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(job)
        task.add_done_callback(_log_crash)
        self._tasks.append(task)

    async def _stop_tasks(self) -> None:
        await _cancel(self._tasks)


@asynccontextmanager
async def _reaching(whom: str, timeout_s: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(timeout_s):
            yield
    except TimeoutError:
        raise UnreachableError(f"No answer came from {whom} within {timeout_s:g} s.") from None
    except UnreachableError as error:
        raise UnreachableError(f"No answer came from {whom}: {error}.") from None


async def _cancel(tasks: Sequence[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _log_crash(task: asyncio.Task[None]) -> None:
    if not task.cancelled():
        log.error("A background task of the swarm failed.", exc_info=task.exception())

"""Keeps a p2pd running with our handlers, and replaces it when it dies or swells."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import psutil

from commonweight.errors import CommonweightError, UnreachableError
from commonweight.protocol.ids import Identity
from commonweight.swarm.control import Control
from commonweight.swarm.daemon import START_TIMEOUT_S, daemon_flags, pick_ports, running_daemon
from commonweight.swarm.dialing import reaching
from commonweight.swarm.relay import RELAY_ENVIRONMENT, RELAY_FLAGS, RELAY_PROTOCOL, has_our_limits

MAX_RESIDENT_BYTES = 2 * 10**9  # p2pd bounds neither the streams that name no protocol nor its DHT store

_WATCH_S = 1.0
_FIRST_RETRY_S = 0.25
_MAX_RETRY_S = 5.0
_RELAY_STARTS = 100

log = logging.getLogger(__name__)


class Supervisor:
    """A `bootstrap` peer's p2pd is also a relay and a server of the DHT."""

    def __init__(
        self, control: Control, identity: Identity, listen: Sequence[str], announce: Sequence[str], bootstrap: bool
    ) -> None:
        self._control = control
        self._identity = identity
        self._listen = listen
        self._flags = daemon_flags(listen, announce) + (["-dhtServer", *RELAY_FLAGS] if bootstrap else [])
        self._environment = RELAY_ENVIRONMENT if bootstrap else {}
        self._bootstrap = bootstrap
        self._handlers: dict[str, Path] = {}
        self._running = AsyncExitStack()

    async def start(self) -> None:
        await (self._start_relay() if self._bootstrap else self._spawn())
        async with reaching("our network process", START_TIMEOUT_S):
            if not self._bootstrap:
                await self._control.withdraw(RELAY_PROTOCOL)  # p2pd runs a small relay whatever its flags say
            for protocol, socket_path in list(self._handlers.items()):
                await self._control.add_handler(protocol, socket_path)

    async def stop(self) -> None:
        await self._running.aclose()

    async def add_handler(self, protocol: str, socket_path: Path) -> None:
        self._handlers[protocol] = socket_path
        with suppress(UnreachableError):  # p2pd has died, and the next one will be told
            await self._control.add_handler(protocol, socket_path)

    async def keep_running(self) -> None:
        while True:
            log.warning("The network process (p2pd) %s; restarting it.", await self._failure())
            delay_s = _FIRST_RETRY_S
            while True:
                await self.stop()
                await asyncio.sleep(delay_s)
                try:
                    pick_ports(self._listen)
                    await self.start()
                    break
                except CommonweightError as error:
                    log.warning("%s Trying again.", error)
                    delay_s = min(2 * delay_s, _MAX_RETRY_S)

    async def _failure(self) -> str:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_WATCH_S):
                    return f"ended with status {await self._process.wait()}"
            with suppress(psutil.Error):
                if psutil.Process(self._process.pid).memory_info().rss > MAX_RESIDENT_BYTES:
                    return "has taken too much memory, perhaps in a flood"

    async def _spawn(self) -> None:
        await self.stop()
        daemon = running_daemon(self._control, self._identity, self._flags, self._environment)
        self._process = await self._running.enter_async_context(daemon)

    async def _start_relay(self) -> None:
        stranger = Control(self._control.socket_path.with_name("stranger"))
        async with running_daemon(stranger, Identity.generate(), daemon_flags((), ()), {}):
            for _ in range(_RELAY_STARTS):
                await self._spawn()
                with suppress(UnreachableError):
                    async with reaching("our relay", START_TIMEOUT_S):
                        if await has_our_limits(stranger, self._identity.peer_id, self._listen[0]):
                            return
        log.warning("This relay did not start with its limits, so peers will not use it; restart it if they need to.")

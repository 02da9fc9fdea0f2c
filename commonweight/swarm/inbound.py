"""Answers the streams that peers open. p2pd limits nothing, so every limit is here.

Whatever a peer sends, the worst that follows is that its stream is closed.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from commonweight.errors import ProtocolError
from commonweight.protocol.ids import PeerId
from commonweight.swarm.control import read_caller
from commonweight.swarm.framing import read_frame, write_frame

MAX_STREAMS = 512
MAX_STREAMS_PER_PEER = 32
REQUESTS_PER_S = 1000
REQUEST_BURST = 1000
REQUEST_TIMEOUT_S = 60.0
REPLY_TIMEOUT_S = 120.0
DRAIN_S = 2.0

Handler = Callable[[PeerId, bytes], Awaitable[bytes]]

log = logging.getLogger(__name__)


class RateLimit:
    """A token bucket for each peer, kept as the time at which it is full again."""

    def __init__(self, per_s: float, burst: int) -> None:
        self._interval_s = 1 / per_s
        self._burst_s = burst / per_s
        self._full_at: dict[PeerId, float] = {}
        self._swept_at = 0.0

    def delay_s(self, peer: PeerId, now: float) -> float:
        """Take a token, and say how long to wait for it."""
        if now - self._swept_at > self._burst_s:
            self._full_at = {other: full_at for other, full_at in self._full_at.items() if full_at > now}
            self._swept_at = now
        self._full_at[peer] = max(self._full_at.get(peer, now), now) + self._interval_s
        return max(0.0, self._full_at[peer] - self._burst_s - now)


class Inbound:
    def __init__(self) -> None:
        self._servers: list[asyncio.Server] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._streams: Counter[PeerId] = Counter()
        self._rate = RateLimit(REQUESTS_PER_S, REQUEST_BURST)

    async def listen(self, socket_path: Path, handler: Handler, max_request_bytes: int) -> None:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            if len(self._tasks) >= MAX_STREAMS:
                writer.transport.abort()
                return
            task = asyncio.create_task(self._admit(reader, writer, handler, max_request_bytes))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            task.add_done_callback(lambda _: writer.transport.abort())

        self._servers.append(await asyncio.start_unix_server(accept, socket_path, backlog=MAX_STREAMS))

    async def close(self) -> None:
        for server in self._servers:
            server.close()
        if self._tasks:  # a last reply may still be on its way
            await asyncio.wait(self._tasks, timeout=DRAIN_S)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _admit(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, handler: Handler, max_request_bytes: int
    ) -> None:
        with suppress(ProtocolError, OSError, asyncio.IncompleteReadError):  # TimeoutError is an OSError
            peer = await read_caller(reader)
            if peer is None or self._streams[peer] >= MAX_STREAMS_PER_PEER:
                return
            self._streams[peer] += 1
            try:
                await asyncio.sleep(self._rate.delay_s(peer, time.monotonic()))
                async with asyncio.timeout(REQUEST_TIMEOUT_S):
                    request = await read_frame(reader, max_request_bytes)
                if (reply := await _answer(handler, peer, request)) is not None:
                    async with asyncio.timeout(REPLY_TIMEOUT_S):
                        await write_frame(writer, reply)
                        await reader.read(1)  # the caller closes first, since p2pd may cut a reply short if we do
            finally:
                self._streams[peer] -= 1
                if not self._streams[peer]:
                    del self._streams[peer]


async def _answer(handler: Handler, peer: PeerId, request: bytes) -> bytes | None:
    try:
        return await handler(peer, request)
    except ProtocolError as error:
        log.debug("Closed a stream from %s: %s", peer, error)
    except Exception:
        log.exception("Failed to answer a request from %s.", peer)
    return None

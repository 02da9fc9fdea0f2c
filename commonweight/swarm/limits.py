"""Limits what peers can cost us: streams, buffered bytes, requests a second and bandwidth."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Protocol

from commonweight.protocol.ids import PeerId

ESTABLISHED_STREAMS = 4096
STRANGER_STREAMS = 2048
POOL_BYTES = 128 << 20
STREAMS_PER_PEER = 32
STREAMS_PER_PEER_WHEN_CROWDED = 4
BYTES_PER_PEER = 32 << 20
FREE_BYTES = 16 << 10  # of each stream, so that small messages pass while the pool's bytes are all taken
PATIENCE_S = 1.0
PATIENCE_BYTES_PER_S = 64 << 10
REQUESTS_PER_S = 1000
REQUEST_BURST = 1000

_SWEEP_INTERVAL_S = 0.1

_WIRE_FACTOR = 1.06  # Ethernet, IP, TCP, Noise and yamux, in full packets
_ACKNOWLEDGEMENT_SHARE = 0.025  # what each byte costs in the other direction
_MESSAGE_BYTES = 600  # opening and closing a stream
_CHUNK_S = 0.05
_MAX_CHUNK_BYTES = 256 << 10
_SMALL_BYTES = 16 << 10
_CATCH_UP_S = 0.1  # sleeps overshoot
_ACKNOWLEDGEMENT_LEAD_S = 0.5  # so that a busy direction doesn't halve the other


class PooledStream(Protocol):
    peer: PeerId
    waiting_since: float | None  # for the peer to send or to read; None while we are the ones at work

    def drop(self) -> None: ...


class Pool:
    """Bounds the number of inbound streams and their bytes, in all and for each peer.

    Keys are free, so strangers share one pool and established peers another. A full pool first drops the streams that
    have kept it waiting too long, and then refuses.
    """

    def __init__(self, max_streams: int) -> None:
        self._max_streams = max_streams
        self._sizes: dict[PooledStream, int] = {}
        self._streams_of: Counter[PeerId] = Counter()
        self._bytes_of: Counter[PeerId] = Counter()
        self._swept_at = 0.0
        self.bytes = 0

    def __len__(self) -> int:
        return len(self._sizes)

    def admit(self, stream: PooledStream, now: float) -> bool:
        """Add `stream` if there is room for it, and return whether there was."""
        if len(self) >= self._max_streams:
            self._sweep(now, sparing=stream)
        share = STREAMS_PER_PEER_WHEN_CROWDED if 2 * len(self) >= self._max_streams else STREAMS_PER_PEER
        if len(self) >= self._max_streams or self._streams_of[stream.peer] >= share:
            return False
        self._sizes[stream] = 0
        self._streams_of[stream.peer] += 1
        return True

    def resize(self, stream: PooledStream, size: int, now: float) -> bool:
        """Let `stream` hold `size` bytes from now on if there is room, and return whether there was."""
        growth = max(size - FREE_BYTES, 0) - self._sizes[stream]
        if self._bytes_of[stream.peer] + growth > BYTES_PER_PEER:
            return False
        if self.bytes + growth > POOL_BYTES:
            self._sweep(now, sparing=stream)
        if self.bytes + growth > POOL_BYTES:
            return False
        self._grow(stream, growth)
        return True

    def release(self, stream: PooledStream) -> None:
        if stream in self._sizes:
            self._grow(stream, -self._sizes[stream])
            del self._sizes[stream]
            self._streams_of[stream.peer] -= 1
            if not self._streams_of[stream.peer]:
                del self._streams_of[stream.peer], self._bytes_of[stream.peer]

    def _grow(self, stream: PooledStream, growth: int) -> None:
        self._sizes[stream] += growth
        self._bytes_of[stream.peer] += growth
        self.bytes += growth

    def _sweep(self, now: float, sparing: PooledStream) -> None:
        if now - self._swept_at < _SWEEP_INTERVAL_S:
            return
        self._swept_at = now
        for stream, size in list(self._sizes.items()):
            since = stream.waiting_since
            if stream is not sparing and since is not None and now - since > PATIENCE_S + size / PATIENCE_BYTES_PER_S:
                self.release(stream)
                stream.drop()


class RateLimit:
    """A token bucket for each peer, kept as the time at which it is full again."""

    def __init__(self, per_s: float, burst: int) -> None:
        self._interval_s = 1 / per_s
        self._burst_s = burst / per_s
        self._full_at: dict[PeerId, float] = {}
        self._swept_at = 0.0

    def delay_s(self, peer: PeerId, now: float) -> float:
        """Take a token, and return how long to wait for it."""
        if now - self._swept_at > self._burst_s:
            self._full_at = {other: full_at for other, full_at in self._full_at.items() if full_at > now}
            self._swept_at = now
        self._full_at[peer] = max(self._full_at.get(peer, now), now) + self._interval_s
        return max(0.0, self._full_at[peer] - self._burst_s - now)


class Meter:
    """Paces the bytes in one direction, by keeping the time at which all that were booked will have passed."""

    def __init__(self, bytes_per_s: float | None) -> None:
        self._bytes_per_s = bytes_per_s or math.inf
        self._paid_at = -math.inf
        self.chunk_bytes = math.ceil(min(self._bytes_per_s * _CHUNK_S, _MAX_CHUNK_BYTES))

    def book(self, count: float, now: float) -> float:
        """Book `count` bytes, and return how long to wait before they pass."""
        self._paid_at = max(self._paid_at, now - _CATCH_UP_S) + count / self._bytes_per_s
        return self._paid_at - now


class Bandwidth:
    """Holds traffic to a volunteer's caps, as measured on the wire with headers and acknowledgements."""

    def __init__(self, upload_bytes_per_s: float | None = None, download_bytes_per_s: float | None = None) -> None:
        self._is_capped = bool(upload_bytes_per_s or download_bytes_per_s)
        self._up, self._down = Meter(upload_bytes_per_s), Meter(download_bytes_per_s)
        self._replying, self._expecting = asyncio.Lock(), asyncio.Lock()
        self._credit_bytes = 0

    async def send(self, transport: asyncio.WriteTransport, data: bytes, is_reply: bool = False) -> None:
        """Write `data` within the cap. Large replies go one at a time, which leaves half of it to our own requests."""
        if not self._is_capped:
            transport.write(data)
            return
        await self._pay(_MESSAGE_BYTES, self._up, self._down)
        async with self._replying if is_reply and len(data) > _SMALL_BYTES else nullcontext():
            for start, end in _chunks(len(data), self._up):
                if not transport.is_closing():
                    await self._pay(end - start, self._up, self._down)
                if transport.is_closing():
                    return
                transport.write(data[start:end])

    async def expect(self, count: int) -> None:
        """Pay for a large reply before asking for it, since a sender can't be slowed once it has been asked."""
        if self._is_capped:
            async with self._expecting:
                covered = min(count, self._credit_bytes)
                self._credit_bytes -= covered
                await self._pay_for_download(count - covered)

    async def received(self, count: int, expected: int = 0) -> None:
        """Pay for a message that has arrived. What was `expected` and did not come goes towards the next reply."""
        if self._is_capped:
            self._credit_bytes = max(self._credit_bytes, expected - count)
            await self._pay_for_download(max(count - expected, 0) + _MESSAGE_BYTES)

    async def _pay_for_download(self, count: int) -> None:
        for start, end in _chunks(count, self._down):
            await self._pay(end - start, self._down, self._up)

    async def _pay(self, count: int, meter: Meter, opposite: Meter) -> None:
        now = time.monotonic()
        acknowledged_s = opposite.book(count * _ACKNOWLEDGEMENT_SHARE, now) - _ACKNOWLEDGEMENT_LEAD_S
        await asyncio.sleep(max(meter.book(count * _WIRE_FACTOR, now), acknowledged_s))


def _chunks(count: int, meter: Meter) -> Iterator[tuple[int, int]]:
    return ((start, min(start + meter.chunk_bytes, count)) for start in range(0, count, meter.chunk_bytes))

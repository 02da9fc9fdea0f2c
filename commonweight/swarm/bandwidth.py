"""Caps on upload and download, as a router would count them: with headers and acknowledgements.

Bytes go in small chunks, first come first served, and bulk transfers take turns, so a heartbeat never waits long.
"""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import nullcontext

_WIRE_FACTOR = 1.06  # Ethernet, IP, TCP, Noise and yamux, in full packets
_ACKNOWLEDGEMENT_SHARE = 0.025  # what each byte costs in the other direction
_MESSAGE_BYTES = 600  # opening and closing a stream
_CHUNK_S = 0.05
_MAX_CHUNK_BYTES = 256 << 10
_SMALL_BYTES = 16 << 10
_CATCH_UP_S = 0.1  # sleeps overshoot
_ACKNOWLEDGEMENT_LEAD_S = 0.5  # so that a busy direction doesn't halve the other


class Meter:
    """One direction's cap, kept as the time by which all that was booked has been paid for."""

    def __init__(self, bytes_per_s: float | None) -> None:
        self._bytes_per_s = bytes_per_s or math.inf
        self._paid_at = -math.inf
        self.chunk_bytes = math.ceil(min(self._bytes_per_s * _CHUNK_S, _MAX_CHUNK_BYTES))

    def book(self, count: float, now: float) -> float:
        """How long to wait before `count` more bytes."""
        self._paid_at = max(self._paid_at, now - _CATCH_UP_S) + count / self._bytes_per_s
        return self._paid_at - now


class Bandwidth:
    def __init__(self, upload_bytes_per_s: float | None = None, download_bytes_per_s: float | None = None) -> None:
        self._is_capped = bool(upload_bytes_per_s or download_bytes_per_s)
        self._up, self._down = Meter(upload_bytes_per_s), Meter(download_bytes_per_s)
        self._replying, self._expecting = asyncio.Lock(), asyncio.Lock()
        self._credit_bytes = 0

    async def send(self, transport: asyncio.WriteTransport, data: bytes, is_reply: bool = False) -> None:
        """Large replies go one at a time, which leaves at least half of the cap to our own requests."""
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
        """What was paid for and did not come goes towards the next reply."""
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

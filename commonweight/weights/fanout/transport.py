"""What the fan-out is handed: a node's `Swarm` and its `Link` fit these."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from commonweight.protocol.envelope import M, Signed
from commonweight.protocol.ids import Cid, PeerId


class Transport(Protocol):
    async def call(
        self,
        peer: PeerId,
        protocol: str,
        request: bytes,
        *,
        max_reply_bytes: int,
        timeout_s: float,
        expected_bytes: int,
    ) -> bytes: ...

    async def serve(
        self, protocol: str, handler: Callable[[PeerId, bytes], Awaitable[bytes]], *, max_request_bytes: int
    ) -> None: ...

    async def addresses(self) -> list[str]: ...

    def introduce(self, peer: PeerId, addresses: Sequence[str]) -> None: ...


class Voice(Protocol):
    """One key's voice in one run."""

    @property
    def run(self) -> Cid: ...

    def sign(self, message: M) -> Signed[M]: ...


class Line(Voice, Protocol):
    @property
    def swarm(self) -> Transport: ...

    @property
    def coordinator(self) -> PeerId: ...

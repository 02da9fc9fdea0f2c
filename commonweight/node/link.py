"""A node's line to its coordinator. Nothing comes out of it that the run's root key has not vouched for."""

import asyncio
import logging
from collections.abc import Callable

from commonweight.errors import ProtocolError, UnreachableError, VersionError
from commonweight.protocol import limits
from commonweight.protocol.envelope import M, Message, Signed, sign, verify
from commonweight.protocol.ids import Cid, Identity, PeerId
from commonweight.protocol.invite import Invite
from commonweight.protocol.messages import (
    BLOCKS_PROTOCOL,
    WORK_PROTOCOL,
    Delegation,
    Fetch,
    Hello,
    Refusal,
    Terms,
    Welcome,
)
from commonweight.swarm.host import Swarm

_HELLO_TIMEOUT_S = 10.0
_CALL_TIMEOUT_S = 60.0
_MAX_WELCOME_BYTES = 1 << 17
_RETRY_S = 1.0

log = logging.getLogger(__name__)


class Link:
    def __init__(self, swarm: Swarm, identity: Identity, invite: Invite) -> None:
        self.swarm = swarm
        self._identity = identity
        self._root = invite.root
        self.run = invite.run
        self.node = identity.peer_id
        self._coordinator: PeerId | None = None
        self._delegation = 0

    @property
    def coordinator(self) -> PeerId:
        assert self._coordinator, "join first"
        return self._coordinator

    async def join(self, on_waiting: Callable[[str], None]) -> Signed[Terms]:
        """Find the coordinator, however long that takes. The DHT gives only hints: each candidate must prove itself."""
        while True:
            connected = await self.swarm.connected()
            known = [self._coordinator] if self._coordinator else []
            candidates = dict.fromkeys([*known, *await self.swarm.providers(self.run), *connected])
            reason = "the run's coordinator to come online" if connected else "an entry peer of the invite to answer"
            greetings = [asyncio.create_task(self._greet(peer)) for peer in candidates]
            try:
                for greeting in asyncio.as_completed(greetings):
                    try:
                        return await greeting
                    except VersionError as error:
                        reason = f"a coordinator that speaks our protocol. {error}"
                    except (ProtocolError, UnreachableError) as error:
                        log.debug("%s", error)
            finally:
                for task in greetings:
                    task.cancel()
                await asyncio.gather(*greetings, return_exceptions=True)
            on_waiting(reason)
            await asyncio.sleep(_RETRY_S)

    def sign(self, message: M) -> Signed[M]:
        return sign(self._identity, self.run, message)

    def verify(self, raw: bytes, kind: type[M]) -> Signed[M]:
        return verify(raw, self.run, self.coordinator, kind)

    async def call(self, request: Message | bytes, reply: type[M]) -> M:
        """`request` may be signed already. A `Refusal` is raised as a `ProtocolError`."""
        raw = await self.swarm.call(
            self.coordinator,
            WORK_PROTOCOL,
            request if isinstance(request, bytes) else self.sign(request).raw,
            max_reply_bytes=limits.MAX_REPLY_BYTES,
            timeout_s=_CALL_TIMEOUT_S,
        )
        message: Message = verify(raw, self.run, self.coordinator, reply, Refusal).message
        if isinstance(message, Refusal):
            raise ProtocolError(f"The coordinator refused: {message.reason}")
        assert isinstance(message, reply)
        return message

    async def fetch_block(self, file: Cid, index: int) -> bytes:
        request = self.sign(Fetch(file, index)).raw
        return await self.swarm.call(
            self.coordinator, BLOCKS_PROTOCOL, request, max_reply_bytes=limits.BLOCK_BYTES, timeout_s=_CALL_TIMEOUT_S
        )

    async def _greet(self, peer: PeerId) -> Signed[Terms]:
        raw = await self.swarm.call(
            peer, WORK_PROTOCOL, self.sign(Hello()).raw, max_reply_bytes=_MAX_WELCOME_BYTES, timeout_s=_HELLO_TIMEOUT_S
        )
        welcome = verify(raw, self.run, peer, Welcome).message
        delegation = verify(welcome.delegation, self.run, self._root, Delegation).message
        if delegation.coordinator != peer or delegation.number < self._delegation:
            raise ProtocolError(f"{peer} is not this run's coordinator.")
        terms = verify(welcome.terms, self.run, peer, Terms)
        self._coordinator, self._delegation = peer, delegation.number
        return terms

"""A node's requests for blocks, to the origin and to its peers, and its answers to theirs."""

import asyncio
from contextlib import suppress

from commonweight.errors import ProtocolError, UnreachableError
from commonweight.protocol import blocks
from commonweight.protocol.blocks import PEERS_PROTOCOL, TRACKER_PROTOCOL, BundleId, Leads, Pull, Seek, Ticket
from commonweight.protocol.envelope import Message, Signed, verify
from commonweight.protocol.ids import Cid, PeerId
from commonweight.protocol.limits import BLOCK_BYTES
from commonweight.protocol.messages import BLOCKS_PROTOCOL, Fetch, Refusal
from commonweight.runtime.tasks import now
from commonweight.weights.fanout.blocksets import BlockSet, bitmap_bytes, from_bitmap, span, to_bitmap
from commonweight.weights.fanout.bundle import Bundle, block_size
from commonweight.weights.fanout.neighbours import Neighbours
from commonweight.weights.fanout.picking import Need
from commonweight.weights.fanout.shelf import Shelf
from commonweight.weights.fanout.transport import Line

NEWS_WAIT_S = 5.0
NEWS_TIMEOUT_S = 20.0
BLOCK_TIMEOUT_S = 120.0  # a source may be slow by its owner's choice, and a late request is repeated long before this

_RELIST_S = 60.0
_NO_NEED = Need()


class GoneError(UnreachableError):
    """The origin answered, but not with the block."""


class Exchange:
    def __init__(self, line: Line, shelf: Shelf) -> None:
        self.neighbours = Neighbours()
        self.offered: dict[BundleId, Bundle] = {}
        self._line = line
        self._shelf = shelf
        self._ticket: Signed[Ticket] | None = None

    async def serve(self) -> None:
        """Pass on what is offered, and stay on the tracker's list, until cancelled."""
        await self._line.swarm.serve(PEERS_PROTOCOL, self._answer, max_request_bytes=blocks.MAX_PULL_BYTES)
        while True:
            await asyncio.sleep(_RELIST_S)
            with suppress(ProtocolError, UnreachableError):
                await self.seek()

    def offer(self, bundle: Bundle) -> None:
        self.offered[bundle.id] = bundle
        self._shelf.change.notify()

    def has_ticket_for(self, bundle: Bundle) -> bool:
        return self._ticket is not None and bundle.version <= self._ticket.message.version

    async def seek(self, bundle: Bundle | None = None, need: Need = _NO_NEED) -> Leads:
        line = self._line
        own = await line.swarm.addresses()
        addresses = [each for each in own if each.isascii() and len(each) <= blocks.MAX_ADDRESS_CHARACTERS]
        wanted = to_bitmap(need.wanted, need.wanted.bit_length())
        seek = Seek(addresses[: blocks.MAX_ADDRESSES], bundle.id if bundle else None, wanted, need.starved)
        raw = await self._call(line.coordinator, TRACKER_PROTOCOL, seek, blocks.MAX_LEADS_BYTES)
        reply: Message = verify(raw, line.run, line.coordinator, Leads, Refusal).message
        if isinstance(reply, Refusal):
            raise ProtocolError(f"The coordinator refused: {reply.reason}")
        assert isinstance(reply, Leads)
        self._ticket = verify(reply.ticket, line.run, line.coordinator, Ticket)
        for contact in reply.peers:
            line.swarm.introduce(contact.peer, contact.addresses)
        return reply

    async def fetch(self, file: Cid, index: int, size: int = 0) -> bytes:
        """From the origin, and unchecked."""
        if block := await self._call(self._line.coordinator, BLOCKS_PROTOCOL, Fetch(file, index), BLOCK_BYTES, size):
            return block
        raise GoneError(f"The coordinator no longer holds {file}, or does not admit this peer.")

    async def pull(self, peer: PeerId, bundle: Bundle, block: int | None, seen: int) -> tuple[BlockSet, bytes]:
        """What the peer says that it holds, and the block, unchecked, if it sent one."""
        assert self._ticket
        split, size = bitmap_bytes(bundle.blocks), 0 if block is None else block_size(*bundle.locate(block))
        pull = Pull(self._ticket.raw, bundle.id, block, seen)
        reply = await self._call(peer, PEERS_PROTOCOL, pull, split + size, size)
        return from_bitmap(reply[:split]) & span(0, bundle.blocks), reply[split:]

    async def _call(self, peer: PeerId, protocol: str, request: Message, max_bytes: int, size: int = 0) -> bytes:
        return await self._line.swarm.call(
            peer,
            protocol,
            self._line.sign(request).raw,
            max_reply_bytes=max_bytes,
            timeout_s=BLOCK_TIMEOUT_S if size else NEWS_TIMEOUT_S,
            expected_bytes=size,
        )

    async def _answer(self, peer: PeerId, request: bytes) -> bytes:
        pull = verify(request, self._line.run, peer, Pull).message
        ticket = verify(pull.ticket, self._line.run, self._line.coordinator, Ticket).message
        if ticket.node != peer:
            raise ProtocolError("The ticket is another node's.")
        self.neighbours.greet(peer, now())
        deadline = now() + NEWS_WAIT_S
        while True:
            bundle = self.offered.get(pull.bundle)
            if bundle and bundle.version > ticket.version:
                raise ProtocolError("The ticket has run out.")
            held = bundle.gather(self._shelf.held) if bundle else 0
            if pull.block is not None or held.bit_count() != pull.seen or now() >= deadline:
                break
            await self._shelf.change.wait(deadline - now())
        if not bundle:
            return b""
        block = (
            self._shelf.read(*bundle.locate(pull.block)) if pull.block is not None and held >> pull.block & 1 else b""
        )
        return to_bitmap(held, bundle.blocks) + block

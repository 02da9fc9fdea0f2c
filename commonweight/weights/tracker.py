"""The coordinator's tracker: tells a node which peers to try, and which blocks it may take from the origin.

Each block is granted once, to a node that will pass it on. It is granted again only to a starved node, and only after
it has had time to spread. That time shrinks with each grant, so a swarm that passes nothing on is still served.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from random import Random
from typing import NamedTuple

from commonweight.protocol import blocks as limits
from commonweight.protocol.blocks import TICKET_VERSIONS, BundleId, Contact, Leads, Seek, Ticket
from commonweight.protocol.envelope import verify
from commonweight.protocol.ids import PeerId
from commonweight.protocol.messages import Refusal
from commonweight.runtime.tasks import now
from commonweight.weights.bundle import Bitfield, from_bitmap, random_block
from commonweight.weights.exchange import RunSigner
from commonweight.weights.picker import TARGET_NEIGHBOURS, Need, TransferTimes
from commonweight.weights.store import Policy

SEEKS_PER_S = 50
LISTED_S = 180.0

_MAX_LISTED = 16384
_MAX_BUNDLES = 32
_SLOTS = 16  # blocks under way at once: with more, each would take longer to reach a node that can pass it on
_BLOCKS_PER_GRANT = 2
_HOP_S = 4.0
_REMEMBERED = 4096
_TRIES = 16


class Tracker:
    """Answers an admitted node's `Seek` with `Leads` and a ticket."""

    def __init__(
        self, signer: RunSigner, admits: Callable[[PeerId], bool], latest: Callable[[], Policy | None]
    ) -> None:
        self._signer = signer
        self._admits = admits
        self._latest = latest
        self._seeder = SuperSeeder(Random())

    async def answer(self, node: PeerId, request: bytes) -> bytes:
        return self._signer.sign(self._reply(node, verify(request, self._signer.run, node, Seek).message)).raw

    def _reply(self, node: PeerId, seek: Seek) -> Leads | Refusal:
        if not self._admits(node):
            return Refusal(f"Peer {node} is banned, or the run is invite-only and its operator has not allowed it.")
        if not (latest := self._latest()):
            return Refusal("The run has no policy yet.")
        need = Need(from_bitmap(seek.wanted), seek.starved)
        peers, blocks, retry_s = self._seeder.advise(Contact(node, seek.addresses), seek.bundle, need, now())
        ticket = self._signer.sign(Ticket(node, latest.message.version + TICKET_VERSIONS))
        return Leads(ticket.raw, latest.id, [other for other in peers if self._admits(other.peer)], blocks, retry_s)


class Advice(NamedTuple):
    peers: list[Contact]
    blocks: list[int]
    retry_s: float


class SuperSeeder:
    """Lists the nodes, and shares out the origin's blocks as in BitTorrent's super-seeding. No I/O."""

    def __init__(self, rng: Random) -> None:
        self._rng = rng
        self._seen_at: OrderedDict[PeerId, float] = OrderedDict()
        self._listed: dict[PeerId, Contact] = {}
        self._grants_by_bundle: OrderedDict[BundleId, _BundleGrants] = OrderedDict()

    def advise(self, node: Contact, bundle: BundleId | None, need: Need, now: float) -> Advice:
        """List `node`, and return peers for it to try, the blocks that it may fetch, and when to ask again."""
        self._list(node, now)
        if not node.addresses and not need.starved:  # few peers could get a block from it
            need = Need()
        hops = max(math.log(len(self._seen_at), TARGET_NEIGHBOURS), 1)
        blocks = self._grants_of(bundle).grant(node.peer, need, hops, self._rng, now) if bundle else []
        drawn = self._rng.sample(list(self._listed.values()), min(2 * limits.MAX_CONTACTS, len(self._listed)))
        others = sorted((other for other in drawn if other.peer != node.peer), key=_is_relayed)
        return Advice(others[: limits.MAX_CONTACTS], blocks, min(len(self._seen_at) / SEEKS_PER_S, limits.MAX_RETRY_S))

    def _list(self, node: Contact, now: float) -> None:
        self._seen_at[node.peer] = now
        self._seen_at.move_to_end(node.peer)
        if node.addresses:
            self._listed[node.peer] = node
        else:
            self._listed.pop(node.peer, None)
        while len(self._seen_at) > _MAX_LISTED or now - next(iter(self._seen_at.values())) > LISTED_S:
            self._listed.pop(self._seen_at.popitem(last=False)[0], None)

    def _grants_of(self, bundle: BundleId) -> "_BundleGrants":
        grants = self._grants_by_bundle.setdefault(bundle, _BundleGrants())
        self._grants_by_bundle.move_to_end(bundle)
        if len(self._grants_by_bundle) > _MAX_BUNDLES:
            self._grants_by_bundle.popitem(last=False)
        return grants


def _is_relayed(contact: Contact) -> bool:
    return all("/p2p-circuit" in address for address in contact.addresses)


class _Grant(NamedTuple):
    blocks: list[int]
    at: float


class _Sent(NamedTuple):
    times: int
    at: float


class _BundleGrants:
    """Records which blocks of one bundle have been granted, to whom and when."""

    def __init__(self) -> None:
        self._granted: Bitfield = 0
        self._sent: OrderedDict[int, _Sent] = OrderedDict()
        self._grants: OrderedDict[PeerId, _Grant] = OrderedDict()  # each ends with its node's next seek
        self._times = TransferTimes()

    def grant(self, node: PeerId, need: Need, hops: float, rng: Random, now: float) -> list[int]:
        if ended := self._grants.pop(node, None):
            self._times.add(now - ended.at)
        wanted, under_way = need.wanted, self._under_way(now)
        blocks: list[int] = []
        while wanted and len(blocks) < min(_BLOCKS_PER_GRANT, _SLOTS - len(under_way)):
            if fresh := wanted & ~self._granted:
                block = random_block(fresh, rng)
            elif need.starved and (overdue := self._overdue(wanted, hops, rng, now)):
                block = min(overdue, key=self._times_sent)
            else:
                break
            blocks.append(block)
            wanted &= ~(1 << block)
            self._granted |= 1 << block
            self._sent[block] = _Sent(self._times_sent(block) + 1, now)
            self._sent.move_to_end(block)
        if blocks:
            self._grants[node] = _Grant(blocks, now)
        for record in (self._sent, self._grants):
            while len(record) > _REMEMBERED:
                record.popitem(last=False)
        return blocks

    def _under_way(self, now: float) -> list[int]:
        """Return the blocks now being sent. A late grant stops counting, so a slow node keeps nobody waiting."""
        blocks: list[int] = []
        for grant in reversed(self._grants.values()):
            if now - grant.at > self._times.late_s:
                break
            blocks += grant.blocks
        return blocks

    def _overdue(self, wanted: Bitfield, hops: float, rng: Random, now: float) -> list[int]:
        """Return a sample of the `wanted` blocks that have had time to spread since they were last sent."""
        spread_s = hops * max(_HOP_S, self._times.late_s)
        drawn = [random_block(wanted, rng) for _ in range(_TRIES)]
        return [b for b in drawn if not (sent := self._sent.get(b)) or now - sent.at >= spread_s / sent.times]

    def _times_sent(self, block: int) -> int:
        return self._sent[block].times if block in self._sent else 0

"""The coordinator's side of the fan-out: it answers each `Seek` with a ticket and the `Rationer`'s advice."""

from collections.abc import Callable
from random import Random

from commonweight.protocol.blocks import TICKET_VERSIONS, Contact, Leads, Seek, Ticket
from commonweight.protocol.envelope import verify
from commonweight.protocol.ids import PeerId
from commonweight.protocol.messages import Refusal
from commonweight.runtime.tasks import now
from commonweight.weights.fanout.blocksets import from_bitmap
from commonweight.weights.fanout.picking import Need
from commonweight.weights.fanout.rationing import Rationer
from commonweight.weights.fanout.transport import Voice
from commonweight.weights.store import Policy


class Tracker:
    def __init__(self, voice: Voice, admits: Callable[[PeerId], bool], latest: Callable[[], Policy | None]) -> None:
        self._voice = voice
        self._admits = admits
        self._latest = latest
        self._rationer = Rationer(Random())

    async def answer(self, node: PeerId, request: bytes) -> bytes:
        return self._voice.sign(self._reply(node, verify(request, self._voice.run, node, Seek).message)).raw

    def _reply(self, node: PeerId, seek: Seek) -> Leads | Refusal:
        if not self._admits(node):
            return Refusal(f"Peer {node} is banned, or the run is invite-only and its operator has not allowed it.")
        if not (latest := self._latest()):
            return Refusal("The run has no policy yet.")
        need = Need(from_bitmap(seek.wanted), seek.starved)
        peers, blocks, retry_s = self._rationer.advise(Contact(node, seek.addresses), seek.bundle, need, now())
        ticket = self._voice.sign(Ticket(node, latest.message.version + TICKET_VERSIONS))
        return Leads(ticket.raw, latest.id, [other for other in peers if self._admits(other.peer)], blocks, retry_s)

"""Answers nodes. A request counts only if the peer at the other end of its stream signed it."""

import time
from collections import OrderedDict

from msgspec.structs import replace

from commonweight.coordinator.calibrating import Calibrating
from commonweight.coordinator.folder import Signer
from commonweight.coordinator.leases import Leases
from commonweight.coordinator.policies import Policies
from commonweight.errors import VersionError
from commonweight.ledger.writer import Ledger
from commonweight.protocol import limits, merkle
from commonweight.protocol.envelope import Message, Signed, verify
from commonweight.protocol.ids import Cid, PeerId
from commonweight.protocol.messages import (
    Ask,
    Decline,
    Delegation,
    Fetch,
    Hello,
    Offer,
    Outcome,
    Practice,
    Recall,
    Receipt,
    Received,
    Refusal,
    Result,
    Welcome,
)
from commonweight.protocol.precision import admits
from commonweight.runtime.tasks import Change
from commonweight.verification.checks import Finding

SILENCE_S = 45.0
_MAX_REMEMBERED_NODES = 100_000
_DECLINE_WINDOW_S = 2.0  # any longer, and a node could look at its tokens first


class Desk:
    def __init__(
        self,
        signer: Signer,
        delegation: Signed[Delegation],
        calibrating: Calibrating,
        ledger: Ledger,
        leases: Leases,
        policies: Policies,
        change: Change,
        invite_only: bool,
    ) -> None:
        self._signer = signer
        self._delegation = delegation
        self._calibrating = calibrating
        self._invite_only = invite_only
        self.allowed = ledger.allowed()
        self._ledger = ledger
        self._leases = leases
        self._policies = policies
        self._change = change
        self._heard_at: OrderedDict[PeerId, float] = OrderedDict()
        self.pinned: set[Cid] = set()  # policies that evaluations need
        self.finished = False

    def is_present(self, node: PeerId) -> bool:
        return node in self._heard_at and time.monotonic() - self._heard_at[node] < SILENCE_S

    def present(self) -> list[PeerId]:
        return [node for node in self._heard_at if self.is_present(node)]

    async def answer_fetch(self, peer: PeerId, request: bytes) -> bytes:
        fetch = verify(request, self._signer.run, peer, Fetch).message
        return self._policies.read_block(fetch.file, fetch.block) if self._admits(peer) else b""

    async def answer(self, peer: PeerId, request: bytes) -> bytes:
        try:
            signed: Signed[Message] = verify(
                request, self._signer.run, peer, Hello, Ask, Result, Decline, Recall, Practice
            )
        except VersionError:
            # The first byte of any reply tells the node which version to get.
            return self._signer.sign(Refusal("This run speaks another version of the protocol.")).raw
        return self._signer.sign(await self._reply(peer, signed)).raw

    async def _reply(self, node: PeerId, signed: Signed[Message]) -> Message:
        if self.is_present(node):  # delivering many results over a slow link can take longer than the silence allowed
            self._hear(node)
        match signed.message:
            case Ask() as ask:
                return await self._offer(node, ask)
            case Result() as result:
                known = self._leases.receive(Signed(result, node, signed.raw))
                return Received(signed.id) if known else Refusal("That lease was not given to this node.")
            case Decline() as decline:
                self._take_back(node, decline)
                return Received(signed.id)
            case Recall() | Practice() if not self._admits(node):
                return Refusal("This node may not take part.")
            case Practice(policy=policy):
                return await self._calibrating.probe(policy) or Refusal("There is no probe for that policy.")
            case Recall(context=context):
                return self._ledger.context(context) or Refusal("That context is unknown.")
        return Welcome(self._delegation.raw, self._calibrating.terms.raw)

    def _admits(self, node: PeerId) -> bool:
        return node not in self._leases.standings.bans and (node in self.allowed or not self._invite_only)

    async def _offer(self, node: PeerId, ask: Ask) -> Offer:
        if self._admits(node):
            self._hear(node)
        # A lease that the node doesn't know of was in a reply that never arrived.
        known = set(ask.unsettled)
        for lease in self._leases.of(node):
            if lease.signed.id not in known and not lease.result:
                self._leases.settle(lease, Finding(Outcome.LOST, "the node does not hold the lease"))

        deadline = time.monotonic() + ask.wait_s
        while True:
            offer = self._offer_now(node, ask)
            news = offer.leases or offer.receipts or offer.finished or offer.banned
            if news or next(iter(offer.policies), None) != ask.latest or time.monotonic() >= deadline:
                break
            await self._change.wait(deadline - time.monotonic())
        if offer.finished or offer.banned:
            self._heard_at.pop(node, None)
            self._change.notify()
        if head := self._ledger.last_head():
            consistency = merkle.consistency_proof(ask.log_size, head.message.size, self._ledger.subtree)
            return replace(offer, head=head.raw, consistency=consistency)
        return offer

    def _offer_now(self, node: PeerId, ask: Ask) -> Offer:
        terms, ban = self._calibrating.terms, self._leases.standings.bans.get(node)
        latest = self._policies.latest if self._admits(node) else None
        lowest = terms.message.precision
        leases = []
        if ban:
            reason = ban
        elif not self._admits(node):
            reason = f"the operator of this invite-only run to allow node {node}"
        elif not admits(lowest, ask.precision):
            reason = f"an engine that computes in {lowest} or finer"
        elif latest is None or self._calibrating.step is None:
            reason = "the run's first policy and its calibration"
        else:
            leases = self._leases.issue(node, ask, self._policies.leasable, terms)
            reason = "" if leases else self._why_no_lease(node, ask, latest.id)
        receipts, complete = self._receipts(node, ask, parting=self.finished or ban is not None)
        return Offer(
            terms=terms.id,
            policies=[latest.id, *sorted(self.pinned - {latest.id})][: limits.MAX_POLICIES] if latest else [],
            leases=[lease.raw for lease in leases],
            receipts=receipts,
            reason=reason[: limits.MAX_TEXT_CHARACTERS],
            finished=self.finished and complete,
            banned=ban is not None and complete,
        )

    def _receipts(self, node: PeerId, ask: Ask, parting: bool) -> tuple[list[Receipt], bool]:
        """And whether they are all that the node is owed. Only a node that is leaving can't wait for the next head."""
        settled = (lease for lease in dict.fromkeys(ask.unsettled) if lease not in self._leases.open)
        owed = [at for lease in settled if (at := self._ledger.verdict_position(lease, node)) is not None]
        if not owed:
            return [], True
        if parting and max(owed) >= self._ledger.sealed_size():
            self._ledger.seal(self._signer.sign)
        size = self._ledger.sealed_size()
        ready = [position for position in owed if position < size][: limits.MAX_OFFER_RECEIPTS]
        return [self._ledger.receipt(position, size) for position in ready], len(ready) == len(owed)

    def _why_no_lease(self, node: PeerId, ask: Ask, latest: Cid) -> str:
        smallest = min((turn.size for turn in self._leases.scheduler.waiting()), default=None)
        if smallest is None:
            return "the run to need more rollouts"
        if self._leases.is_cooling_down(node):
            return "a pause to end, as many of its leases came to nothing"
        if latest not in ask.policies:
            return "the latest policy"
        if ask.turns and smallest > ask.tokens:
            return f"a turn that fits: the shortest has {smallest} tokens, and this node has room for {ask.tokens}"
        if self._leases.of(node):
            return "verdicts on its results"
        return "its turn among newcomers" if self._leases.standings.of(node).on_probation else "an older policy"

    def _take_back(self, node: PeerId, decline: Decline) -> None:
        lease = self._leases.open.get(decline.lease)
        if lease and lease.grant.node == node and not lease.result:
            at_once = time.monotonic() - lease.grant.granted_at < _DECLINE_WINDOW_S
            finding = Finding(Outcome.LOST, f"the node declined it: {decline.reason}")
            self._leases.settle(lease, finding, blameless=at_once)

    def _hear(self, node: PeerId) -> None:
        self._heard_at[node] = time.monotonic()
        self._heard_at.move_to_end(node)
        while len(self._heard_at) > _MAX_REMEMBERED_NODES or not self.is_present(next(iter(self._heard_at))):
            self._heard_at.popitem(last=False)

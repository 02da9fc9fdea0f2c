"""Answers nodes. A request counts only if the peer at the other end of its stream signed it.

Idle nodes wait here with their request open. One is woken only when there is something for it.
"""

import asyncio
import math
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from commonweight.coordinator.dispatcher import Dispatcher
from commonweight.coordinator.folder import Signer
from commonweight.coordinator.publisher import Publisher
from commonweight.coordinator.terms import Calibrator
from commonweight.coordinator.verifier_pool import RemoteVerifiers
from commonweight.errors import VersionError
from commonweight.ledger.records import Opening
from commonweight.ledger.writer import Ledger
from commonweight.protocol import limits
from commonweight.protocol.envelope import Message, Signed, verify
from commonweight.protocol.ids import Cid, PeerId
from commonweight.protocol.messages import (
    Ask,
    Decline,
    Delegation,
    Fetch,
    Hello,
    Lease,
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
from commonweight.protocol.reviews import Review
from commonweight.runtime.tasks import Change, now
from commonweight.verification.checks import Finding
from commonweight.weights.tracker import Tracker

_TICK_S = 1.0
_PAUSE_S_PER_WAITING_NODE = 50e-6  # keeps going through the waiting room a small part of the time
_DECLINE_WINDOW_S = 2.0  # any longer, and a node could look at its tokens first


Issue = Callable[[PeerId, Ask, int], list[Signed[Lease]]]


class CoordinatorServer:
    def __init__(
        self,
        signer: Signer,
        delegation: Signed[Delegation],
        calibrating: Calibrator,
        reviews: RemoteVerifiers,
        ledger: Ledger,
        leases: Dispatcher,
        policies: Publisher,
        change: Change,
        invite_only: bool,
    ) -> None:
        self._signer = signer
        self._delegation = delegation
        self._calibrating = calibrating
        self._reviews = reviews
        self._invite_only = invite_only
        self._allowed = {*ledger.allowed(), *reviews.verifiers}
        self._ledger = ledger
        self._leases = leases
        self._policies = policies
        self._change = change
        self._waiting_room = WaitingRoom(leases)
        self.pinned: set[Cid] = set()  # policies that evaluations need
        self.finished = False
        self.tracker = Tracker(signer, self.admits, lambda: policies.latest)
        self._failure: Exception | None = None

    @cached_property
    def _steps(self) -> int:
        opening = self._ledger.last_record(Opening)
        return opening.steps if opening else 0

    async def run(self) -> None:
        """Give turns to the nodes that are waiting, and tell them all of whatever concerns them all."""
        told = None
        try:
            while not self._failure:
                await self._change.wait(_TICK_S)
                await asyncio.sleep(_PAUSE_S_PER_WAITING_NODE * (1 + len(self._waiting_room)))
                if told != (told := (self._wanted_policies(), self._calibrating.terms.id, self.finished)):
                    self._waiting_room.wake_all()
                self._waiting_room.hand_out(self._issue)
            raise self._failure
        finally:
            self._waiting_room.wake_all()

    def follow_operator(self) -> None:
        """Take up what `peers` has put in the ledger."""
        self._allowed = {*self._ledger.allowed(), *self._reviews.verifiers}
        self._leases.follow_operator(self._ledger.bans())
        self._waiting_room.wake_all()

    def seal(self) -> None:
        """Sign a head, under which nodes can have receipts for their verdicts."""
        self._ledger.seal(self._signer.sign)
        self._waiting_room.wake(sorted(self._leases.owed_receipts))
        self._leases.owed_receipts.clear()

    async def answer_fetch(self, peer: PeerId, request: bytes) -> bytes:
        fetch = verify(request, self._signer.run, peer, Fetch).message
        return self._policies.read_block(fetch.file, fetch.block) if self.admits(peer) else b""

    async def answer(self, peer: PeerId, request: bytes) -> bytes:
        try:
            signed: Signed[Message] = verify(
                request, self._signer.run, peer, Hello, Ask, Result, Decline, Recall, Practice, Review
            )
        except VersionError:
            # The first byte of any reply tells the node which version to get.
            return self._signer.sign(Refusal("This run speaks another version of the protocol.")).raw
        try:
            return self._signer.sign(await self.reply(peer, signed)).raw
        except sqlite3.OperationalError as error:
            self._failure = error
            return self._signer.sign(Refusal("The coordinator can't write its ledger.")).raw

    async def reply(self, node: PeerId, signed: Signed[Message]) -> Message:
        self._leases.roster.hear(node, now())
        match signed.message:
            case Ask() as ask:
                return await self._offer(node, ask)
            case Result() as result:
                known = self._leases.receive(Signed(result, node, signed.raw))
                return Received(signed.id) if known else Refusal("That lease was not given to this node.")
            case Decline() as decline:
                self._take_back(node, decline)
                return Received(signed.id)
            case Review() as review:
                return await self._reviews.answer(node, review)
            case Recall() | Practice() if not self.admits(node):
                return Refusal("This node may not take part.")
            case Practice(policy=policy):
                return await self._calibrating.probe(policy) or Refusal("There is no probe for that policy.")
            case Recall(context=context):
                return self._ledger.context(context) or Refusal("That context is unknown.")
        if self.admits(node) and node not in self._reviews.verifiers:
            self._leases.roster.expect(node, now())
        return Welcome(self._delegation.raw, self._calibrating.terms.raw)

    def admits(self, node: PeerId) -> bool:
        return node not in self._leases.standings.bans and (node in self._allowed or not self._invite_only)

    def is_established(self, node: PeerId) -> bool:
        return self.admits(node) and (node in self._allowed or not self._leases.standings.of(node).on_probation)

    async def _offer(self, node: PeerId, ask: Ask) -> Offer:
        if self.admits(node):
            self._leases.roster.enter(node, ask, now())
        for raw in ask.results if self._leases.of(node) else ():  # a stranger can't make us check signatures
            self._leases.receive(verify(raw, self._signer.run, node, Result))
        # A lease that the node doesn't know of was in a reply that never arrived.
        known = set(ask.unsettled)
        for lease in self._leases.of(node):
            if lease.signed.id not in known and not lease.result:
                self._leases.settle(lease, Finding(Outcome.LOST, "the node does not hold the lease"))

        offer = self._offer_of(node, ask, self._issue(node, ask))
        news = offer.leases or offer.receipts or offer.finished or offer.banned
        if ask.wait_s and not news and next(iter(offer.policies), None) == ask.latest:
            offer = self._offer_of(node, ask, await self._waiting_room.wait(node, ask))
            self._leases.roster.hear(node, now())
        if offer.finished or offer.banned:
            self._leases.roster.remove(node)
            self._change.notify()
        return offer

    def _issue(self, node: PeerId, ask: Ask, tasks: int = limits.MAX_OFFER_TURNS) -> list[Signed[Lease]]:
        if self._obstacle(node, ask):
            return []
        return self._leases.issue(node, ask, self._policies.leasable, self._calibrating.terms, tasks)

    def _obstacle(self, node: PeerId, ask: Ask) -> str | None:
        lowest = self._calibrating.terms.message.precision
        if ban := self._leases.standings.bans.get(node):
            return ban
        if not self.admits(node):
            return f"the operator of this invite-only run to allow node {node}"
        if not admits(lowest, ask.precision):
            return f"an engine that computes in {lowest} or finer"
        if self._policies.latest is None or self._calibrating.step is None:
            return "the run's first policy and its calibration"
        return None

    def _wanted_policies(self) -> list[Cid]:
        latest = self._policies.latest
        return [latest.id, *sorted(self.pinned - {latest.id})][: limits.MAX_POLICIES] if latest else []

    def _offer_of(self, node: PeerId, ask: Ask, leases: list[Signed[Lease]]) -> Offer:
        banned = node in self._leases.standings.bans
        reason = "" if leases else self._obstacle(node, ask) or self._why_no_lease(node, ask)
        receipts, complete = self._receipts(node, ask, parting=self.finished or banned)
        head, consistency = self._ledger.head_since(ask.log_size)
        return Offer(
            terms=self._calibrating.terms.id,
            policies=self._wanted_policies() if self.admits(node) else [],
            leases=[lease.raw for lease in leases],
            receipts=receipts,
            reason=reason[: limits.MAX_TEXT_CHARACTERS],
            head=head,
            consistency=consistency,
            finished=self.finished and complete,
            banned=banned and complete,
            step=self._policies.latest.message.step if self._policies.latest else 0,
            steps=self._steps,
            warning=self._leases.scheduler.pace.warning_for(node),
            takes_results=True,
        )

    def _receipts(self, node: PeerId, ask: Ask, parting: bool) -> tuple[list[Receipt], bool]:
        """And whether they are all that the node is owed. Only a node that is leaving can't wait for the next head."""
        settled = (lease for lease in dict.fromkeys(ask.unsettled) if lease not in self._leases.open)
        owed = [at for lease in settled if (at := self._ledger.verdict_position(lease, node)) is not None]
        if not owed:
            return [], True
        if parting and max(owed) >= self._ledger.sealed_size():
            self.seal()
        size = self._ledger.sealed_size()
        ready = [position for position in owed if position < size][: limits.MAX_OFFER_RECEIPTS]
        return [self._ledger.receipt(position, size) for position in ready], len(ready) == len(owed)

    def _why_no_lease(self, node: PeerId, ask: Ask) -> str:
        turn = next(self._leases.scheduler.waiting(), None)
        if turn is None:
            return "the run to need more rollouts"
        if self._leases.is_cooling_down(node):
            return "a pause to end, as many of its leases came to nothing"
        if self._leases.scheduler.pace.is_resting(node, now()):
            return "work that faster nodes can't take"
        if self._wanted_policies()[0] not in ask.policies:
            return "the latest policy"
        if ask.turns and turn.size > ask.tokens:
            return f"a turn that fits: the next has {turn.size} tokens, and this node has room for {ask.tokens}"
        if self._leases.of(node):
            return "verdicts on its results"
        if self._leases.standings.of(node).on_probation:
            return "its turn among newcomers"
        return "an older policy" if turn.job.policy else "turns that are not set aside for other nodes"

    def _take_back(self, node: PeerId, decline: Decline) -> None:
        lease = self._leases.open.get(decline.lease)
        if lease and lease.grant.node == node and not lease.result:
            at_once = now() - lease.grant.granted_at < _DECLINE_WINDOW_S
            finding = Finding(Outcome.LOST, f"the node declined it: {decline.reason}")
            self._leases.settle(lease, finding, blameless=at_once)


@dataclass
class _Seat:
    ask: Ask
    leases: list[Signed[Lease]] = field(default_factory=list)
    called: asyncio.Event = field(default_factory=asyncio.Event)


class WaitingRoom:
    def __init__(self, leases: Dispatcher) -> None:
        self._leases = leases
        self._seats: dict[PeerId, _Seat] = {}  # the longest waiting first

    def __len__(self) -> int:
        return len(self._seats)

    async def wait(self, node: PeerId, ask: Ask) -> list[Signed[Lease]]:
        """Returns the leases that the node was given meanwhile."""
        self.wake([node])
        seat = self._seats[node] = _Seat(ask)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(ask.wait_s):
                    await seat.called.wait()
        finally:
            if self._seats.get(node) is seat:
                del self._seats[node]
        return seat.leases

    def wake(self, nodes: Iterable[PeerId]) -> None:
        for node in nodes:
            if seat := self._seats.pop(node, None):
                seat.called.set()

    def wake_all(self) -> None:
        self.wake(list(self._seats))

    def hand_out(self, issue: Issue) -> None:
        """Spread the waiting tasks. Newcomers take their share first, or they would never get to prove themselves."""
        scheduler, standings = self._leases.scheduler, self._leases.standings
        if not scheduler.waiting_tasks:
            return
        idle = [node for node, seat in self._seats.items() if seat.ask.turns]
        newcomers = sorted((node for node in idle if standings.of(node).on_probation), key=self._leases.debt)
        established = [node for node in idle if not standings.of(node).on_probation]
        for nodes in (newcomers, established):
            for served, node in enumerate(nodes):
                if not scheduler.waiting_tasks or (nodes is newcomers and self._leases.room_for_newcomers() <= 0):
                    break
                seat = self._seats[node]
                seat.leases = issue(node, seat.ask, math.ceil(scheduler.waiting_tasks / (len(nodes) - served)))
                if seat.leases:
                    self.wake([node])

"""A node's work in one precision: ask for leases, hand them to the workload, deliver what comes of them.

Asking is also the heartbeat, so it goes on while the engine generates and while a policy downloads.
"""

import asyncio
import logging
from collections.abc import Container
from contextlib import suppress
from itertools import islice

from commonweight.errors import CommonweightError, ProtocolError, UnreachableError, WorkerError
from commonweight.ledger.receipts import Receipts
from commonweight.node.client import CoordinatorClient
from commonweight.node.policies import Admit, PolicyCache
from commonweight.node.runner import LeaseRunner
from commonweight.node.status import Activity
from commonweight.protocol import limits
from commonweight.protocol.envelope import Signed
from commonweight.protocol.ids import Cid
from commonweight.protocol.messages import (
    Ask,
    Head,
    Lease,
    Offer,
    Outcome,
    Practice,
    Probe,
    Received,
    Result,
    Terms,
    Verdict,
)
from commonweight.protocol.tokens import fingerprint_nats, unpack_tokens
from commonweight.rollout.client import EngineClient
from commonweight.rollout.interface import SampledTurn
from commonweight.runtime.tasks import Change, in_background
from commonweight.verification.self_test import self_test
from commonweight.weights.store import Store

_HEARTBEAT_S = 5.0
_RETRY_S = 1.0
_REFUSALS_TO_WARN = 5
_LEAVING_S = 3.0
_MAX_ENCLOSED_BYTES = 1 << 17

log = logging.getLogger(__name__)


class Session:
    def __init__(
        self,
        link: CoordinatorClient,
        terms: Signed[Terms],
        batching: EngineClient,
        store: Store,
        receipts: Receipts,
        activity: Activity,
        *,
        test_first: bool,
        admit: Admit,
        batch_tokens: int,
    ) -> None:
        self._link = link
        self._terms = terms
        self._batching = batching
        self._receipts = receipts
        self._activity = activity
        self._batch_tokens = batch_tokens
        self._tested = not test_first
        self._may_enclose = False
        self._testing: set[Cid] = set()
        self._change = Change()
        self._holdings = PolicyCache(link, store, self._change, self._policies_in_use, admit)
        self._workload = LeaseRunner(link, batching, store, receipts, self._change)
        self._offered: list[Cid] = []  # the policies named in the request that is under way

    async def run(self) -> Offer | None:
        """Returns the offer that ends the node's part in the run, or None if the run's precision has changed."""
        try:
            return await self._take_part()
        except (asyncio.CancelledError, WorkerError):
            await self._leave()
            raise

    async def _take_part(self) -> Offer | None:
        precision = self._terms.message.precision
        async with in_background(self._holdings.follow(), self._workload.run(), self._pass_own_test()):
            while self._terms.message.precision == precision:
                try:
                    offer = await self._exchange()
                except (UnreachableError, ProtocolError) as error:
                    log.warning("%s", error)
                    await asyncio.sleep(_RETRY_S)
                    await self._join()
                    continue
                if offer.finished or offer.banned:
                    return offer
                self._report(offer)
                if self._is_occupied() and not self._workload.outbox and self._offered == self._holdings.usable():
                    await self._change.wait(_HEARTBEAT_S)
        return None

    async def _leave(self) -> None:
        """Deliver what is done and hand back the rest, so that nobody waits for us to fall silent."""
        self._workload.hand_back("it is leaving")
        with suppress(TimeoutError):
            async with asyncio.timeout(_LEAVING_S):
                await self._deliver()

    async def _join(self) -> None:
        self._terms = await self._link.join(lambda reason: self._activity.report("waiting", reason))

    async def _exchange(self) -> Offer:
        enclosed = self._enclosable()
        await self._deliver(but=enclosed)
        self._may_enclose = False  # if this request fails, each result is sent by itself
        self._offered = self._holdings.usable()
        turns, tokens = self._room()
        offer = await self._link.call(
            Ask(
                engine=self._batching.info.name,
                precision=self._batching.info.precision,
                turns=turns,
                tokens=tokens,
                policies=self._offered,
                unsettled=self._receipts.unsettled(),
                latest=next(iter(self._holdings.wanted), None),
                # Only a node that has nothing of its own to wake up for lets the coordinator keep it waiting.
                wait_s=0 if self._is_occupied() or self._workload.outbox.keys() - enclosed else limits.MAX_WAIT_S,
                log_size=self._receipts.log_size,
                name=self._activity.name,
                results=tuple(enclosed.values()),
            ),
            Offer,
        )
        self._may_enclose = offer.takes_results
        for lease in enclosed:
            del self._workload.outbox[lease]
        self._keep_receipts(offer)
        if offer.terms != self._terms.id and not (offer.finished or offer.banned):
            await self._join()
        leases = [self._link.verify(raw, Lease) for raw in offer.leases]
        await self._workload.accept(leases, {cid: self._holdings.held[cid] for cid in self._offered})
        self._holdings.wanted = offer.policies
        self._change.notify()
        return offer

    def _enclosable(self) -> dict[Cid, bytes]:
        """Small results travel inside the request for more work, which saves a stream and a round trip for each."""
        outbox = self._workload.outbox.items() if self._may_enclose else ()
        small = ((lease, raw) for lease, raw in outbox if raw[1] == Result.KIND and len(raw) <= _MAX_ENCLOSED_BYTES)
        return dict(islice(small, limits.MAX_ASK_RESULTS))

    def _room(self) -> tuple[int, int]:
        """In turns and in tokens. A running batch is topped up once it is half empty, unless a swap is due."""
        info, workload = self._batching.info, self._workload
        turns, tokens = info.max_turns - workload.turns, min(info.max_tokens, self._batch_tokens) - workload.tokens
        is_current = workload.policies == set(self._holdings.wanted[:1])
        has_room = not workload or (is_current and 2 * turns >= info.max_turns and tokens > 0)
        return (turns, tokens) if self._tested and has_room else (0, 0)

    def _keep_receipts(self, offer: Offer) -> None:
        if offer.head:
            self._receipts.add_head(self._link.verify(offer.head, Head), offer.consistency)
        for receipt in offer.receipts:
            verdict = self._link.verify(receipt.verdict, Verdict)
            self._receipts.add_verdict(verdict, receipt)
            self._workload.forget(verdict.message.lease)
            if verdict.message.outcome is not Outcome.ACCEPTED and not offer.banned:  # a ban says it all, once
                log.warning("A lease ended as %s: %s", verdict.message.outcome, verdict.message.reason)

    async def _deliver(self, but: Container[Cid] = ()) -> None:
        """What can't be sent now is tried again after the next `Ask`, until its lease has a verdict."""
        outbox = self._workload.outbox
        for lease, message in [(lease, raw) for lease, raw in outbox.items() if lease not in but]:
            try:
                await self._link.call(message, Received)
            except UnreachableError:
                await asyncio.sleep(_RETRY_S)
                return
            except ProtocolError as error:
                log.warning("%s", error)
            del outbox[lease]

    async def _pass_own_test(self) -> None:
        refused: set[Cid] = set()  # the first may be refused many times, while the verifier calibrates
        while not self._tested:
            await self._change.wait(_HEARTBEAT_S)
            try:
                await self._test_itself()
            except (ProtocolError, UnreachableError) as error:
                if len(refused) < _REFUSALS_TO_WARN and len(refused := refused | self._testing) == _REFUSALS_TO_WARN:
                    log.warning("This node may be too slow to keep up with the run's policies. %s", error)

    async def _test_itself(self) -> None:
        """Stop, rather than be blamed, if our engine's turns would not pass the terms."""
        if not (policy := self._holdings.newest):
            return
        self._testing = {policy.id}
        probe = await self._link.call(Practice(policy.id), Probe)
        requests = await self._workload.requests.of(probe, policy.message.config, self._batching.info.max_tokens)
        own = await self._workload.sample(policy, requests)
        reference = [
            SampledTurn(unpack_tokens(r.tokens), fingerprint_nats(r.fingerprint).tolist()) for r in probe.results
        ]
        if fault := self_test(reference, own, self._terms.message.thresholds):
            raise CommonweightError(fault)
        log.info("The engine passed its test against the run's terms")
        self._tested, self._testing = True, set()
        self._change.notify()

    def _policies_in_use(self) -> set[Cid]:
        return {*self._offered, *self._testing, *self._workload.policies}

    def _is_occupied(self) -> bool:
        return bool(self._workload or self._holdings.missing or (self._holdings.held and not self._tested))

    def _report(self, offer: Offer) -> None:
        self._activity.note_offer(offer)
        self._activity.engine = self._batching.info
        if self._workload:
            self._activity.report("generating", "its engine")
        elif self._holdings.missing:
            self._activity.report("downloading", self._holdings.problem or "the latest policy")
        elif self._is_occupied():
            self._activity.report("testing", "its engine's test against the terms")
        else:
            self._activity.report("idle" if self._holdings.held else "waiting", offer.reason)

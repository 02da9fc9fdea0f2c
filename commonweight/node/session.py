"""A node's work in one precision: ask for leases, generate their turns, deliver the results.

Asking is also the heartbeat, so it goes on while the engine generates and while a policy downloads.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from commonweight.errors import CommonweightError, InterruptedCallError, ProtocolError, UnreachableError, WorkerError
from commonweight.ledger.receipts import Receipts
from commonweight.node.holdings import Admit, Holdings
from commonweight.node.link import Link
from commonweight.node.requests import Requests
from commonweight.protocol import limits
from commonweight.protocol.envelope import Signed
from commonweight.protocol.ids import Cid
from commonweight.protocol.messages import (
    Ask,
    Context,
    Decline,
    Head,
    Lease,
    Offer,
    Outcome,
    Practice,
    Probe,
    Recall,
    Received,
    Result,
    Terms,
    TurnResult,
    Verdict,
)
from commonweight.protocol.tokens import fingerprint, fingerprint_nats, pack_tokens, unpack_tokens
from commonweight.rollout.interface import EngineInfo, PolicyFiles, SampledTurn, TurnRequest
from commonweight.rollout.policy_worker import PolicyWorker
from commonweight.runtime.tasks import Change, in_background
from commonweight.verification.self_test import self_test
from commonweight.weights.store import Policy, Store

_HEARTBEAT_S = 5.0
_RETRY_S = 1.0
_REFUSALS_TO_WARN = 5
_MAX_FAILURES_IN_A_ROW = 3
_LEAVING_S = 3.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Work:
    lease: Cid
    policy: Policy
    requests: list[TurnRequest]


class Session:
    def __init__(
        self,
        link: Link,
        terms: Signed[Terms],
        engine: PolicyWorker,
        info: EngineInfo,
        store: Store,
        receipts: Receipts,
        report: Callable[[str, str], None],
        test_first: bool,
        name: str = "",
        admit: Admit | None = None,
        batch_tokens: int = limits.MAX_OFFER_TOKENS,
    ) -> None:
        self._link = link
        self._terms = terms
        self._engine = engine
        self._info = info
        self._store = store
        self._receipts = receipts
        self._report = report
        self._name = name
        self._batch_tokens = batch_tokens
        self._tested = not test_first
        self._testing: set[Cid] = set()
        self._change = Change()
        self._requests = Requests(lambda context: link.call(Recall(context), Context))
        self._holdings = Holdings(link, store, self._change, self._policies_in_use, admit)
        self._offered: list[Cid] = []  # the policies named in the request that is under way
        self._work: dict[Cid, _Work] = {}
        # What to send about each lease. Those left from before a restart have a result, or are handed back.
        self._outbox = {
            lease: receipts.result_for(lease) or self._decline(lease, "it was restarted")
            for lease in receipts.unsettled()
        }

    async def run(self) -> Offer | None:
        """Returns the offer that ends the node's part in the run, or None if the run's precision has changed."""
        try:
            return await self._take_part()
        except (asyncio.CancelledError, WorkerError):
            await self._leave()
            raise

    async def _take_part(self) -> Offer | None:
        precision = self._terms.message.precision
        async with in_background(self._holdings.follow(), self._generate()):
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
                self._report(*self._activity(offer))
                if self._is_occupied() and not self._outbox and self._offered == self._holdings.usable():
                    await self._change.wait(_HEARTBEAT_S)
        return None

    async def _leave(self) -> None:
        """Deliver what is done and hand back the rest, so that nobody waits for us to fall silent."""
        self._outbox |= {lease: self._decline(lease, "it is leaving") for lease in self._work}
        with suppress(TimeoutError):
            async with asyncio.timeout(_LEAVING_S):
                await self._deliver()

    async def _join(self) -> None:
        self._terms = await self._link.join(lambda reason: self._report("waiting", reason))

    async def _exchange(self) -> Offer:
        await self._deliver()
        idle = self._tested and not self._work
        self._offered = self._holdings.usable()
        offer = await self._link.call(
            Ask(
                engine=self._info.name,
                precision=self._info.precision,
                turns=self._info.max_turns if idle else 0,
                tokens=min(self._info.max_tokens, self._batch_tokens) if idle else 0,
                policies=self._offered,
                unsettled=self._receipts.unsettled(),
                latest=next(iter(self._holdings.wanted), None),
                # Only a node that has nothing of its own to wake up for lets the coordinator keep it waiting.
                wait_s=0 if self._is_occupied() else limits.MAX_WAIT_S,
                log_size=self._receipts.log_size,
                name=self._name,
            ),
            Offer,
        )
        if offer.head:
            self._receipts.add_head(self._link.verify(offer.head, Head), offer.consistency)
        for receipt in offer.receipts:
            verdict = self._link.verify(receipt.verdict, Verdict)
            self._receipts.add_verdict(verdict, receipt)
            self._outbox.pop(verdict.message.lease, None)
            if self._work.pop(verdict.message.lease, None) and not self._work:
                self._engine.interrupt()  # new leases must not wait behind dead ones
            if verdict.message.outcome is not Outcome.ACCEPTED and not offer.banned:  # a ban says it all, once
                log.warning("A lease ended as %s: %s", verdict.message.outcome, verdict.message.reason)
        if offer.terms != self._terms.id and not (offer.finished or offer.banned):
            await self._join()
        self._work |= await self._accept([self._link.verify(raw, Lease) for raw in offer.leases])
        self._holdings.wanted = offer.policies
        self._change.notify()
        return offer

    async def _deliver(self) -> None:
        """What can't be sent now is tried again after the next `Ask`, until its lease has a verdict."""
        for lease, message in list(self._outbox.items()):
            try:
                await self._link.call(message, Received)
            except UnreachableError:
                await asyncio.sleep(_RETRY_S)
                return
            except ProtocolError as error:
                log.warning("%s", error)
            del self._outbox[lease]

    async def _accept(self, leases: list[Signed[Lease]]) -> dict[Cid, _Work]:
        accepted = {}
        held = [request for work in self._work.values() for request in work.requests]
        for signed in leases:
            lease = signed.message
            self._receipts.add_lease(signed.id)
            try:
                if lease.node != self._link.node or lease.policy not in self._offered:
                    raise ProtocolError("The lease is for another node, or a policy that we don't hold.")
                if len(held) + len(lease.turns) > self._info.max_turns:
                    raise ProtocolError("The lease has more turns than this node has room for.")
                policy = self._holdings.held[lease.policy]
                room = self._info.max_tokens - sum(len(request.prompt) + request.max_tokens for request in held)
                requests = await self._requests.of(lease, policy.message.config, room)
            except (ProtocolError, UnreachableError) as error:
                self._outbox[signed.id] = self._decline(signed.id, str(error))
            else:
                accepted[signed.id] = _Work(signed.id, policy, requests)
                held += requests
        return accepted

    async def _test_itself(self) -> None:
        """Stop, rather than be blamed, if our engine's turns would not pass the terms."""
        if not (policy := self._holdings.newest):
            return
        self._testing = {policy.id}
        probe = await self._link.call(Practice(policy.id), Probe)
        own = await self._sample(policy, await self._requests.of(probe, policy.message.config, self._info.max_tokens))
        reference = [
            SampledTurn(unpack_tokens(r.tokens), fingerprint_nats(r.fingerprint).tolist()) for r in probe.results
        ]
        if fault := self_test(reference, own, self._terms.message.thresholds):
            raise CommonweightError(fault)
        log.info("The engine passed its test against the run's terms")
        self._tested, self._testing = True, set()
        self._change.notify()

    async def _generate(self) -> None:
        refused: set[Cid] = set()  # the first may be refused many times, while the verifier calibrates
        while not self._tested:
            await self._change.wait(_HEARTBEAT_S)
            try:
                await self._test_itself()
            except (ProtocolError, UnreachableError) as error:
                if len(refused) < _REFUSALS_TO_WARN and len(refused := refused | self._testing) == _REFUSALS_TO_WARN:
                    log.warning("This node may be too slow to keep up with the run's policies. %s", error)
        crashes = 0
        while True:
            while not self._work:
                await self._change.wait()
            policy = next(iter(self._work.values())).policy
            batch = [work for work in self._work.values() if work.policy is policy]
            try:
                messages = await self._results(policy, batch)
                crashes = 0
            except InterruptedCallError:
                continue
            except ProtocolError as error:  # the operator's weights don't load
                log.warning("%s", error)
                messages = {work.lease: self._decline(work.lease, str(error)) for work in batch}
            except WorkerError as error:
                crashes += 1
                if crashes == _MAX_FAILURES_IN_A_ROW:
                    raise
                log.warning("%s Its leases are handed back.", error)
                messages = {work.lease: self._decline(work.lease, "its engine crashed") for work in batch}
            for lease, message in messages.items():
                if self._work.pop(lease, None):
                    self._outbox[lease] = message
            self._change.notify()

    async def _sample(self, policy: Policy, requests: list[TurnRequest]) -> list[SampledTurn]:
        files = PolicyFiles(policy.message.config, self._store.paths(policy.message.shards))
        self._info = await self._engine.call_on(files, "describe", returns=EngineInfo)  # its room depends on the model
        return await self._engine.call_on(files, "generate", requests, returns=list[SampledTurn])

    async def _results(self, policy: Policy, batch: list[_Work]) -> dict[Cid, bytes]:
        started = time.monotonic()
        sampled = await self._sample(policy, [request for work in batch for request in work.requests])
        tokens = sum(len(turn.tokens) for turn in sampled)
        log.info(
            "Generated %d turns on step %d at %.0f tokens/s; credit so far: %d",
            *(len(sampled), policy.message.step, tokens / (time.monotonic() - started), self._receipts.credit),
        )
        turns = (TurnResult(pack_tokens(turn.tokens), fingerprint(turn.logprobs)) for turn in sampled)
        results = {}
        for work in batch:
            results[work.lease] = self._link.sign(Result(work.lease, list(islice(turns, len(work.requests))))).raw
            self._receipts.add_result(work.lease, results[work.lease])
        return results

    def _decline(self, lease: Cid, reason: str) -> bytes:
        return self._link.sign(Decline(lease, reason[: limits.MAX_TEXT_CHARACTERS])).raw

    def _policies_in_use(self) -> set[Cid]:
        return {*self._offered, *self._testing, *(work.policy.id for work in self._work.values())}

    def _is_occupied(self) -> bool:
        return bool(self._work or self._holdings.missing or (self._holdings.held and not self._tested))

    def _activity(self, offer: Offer) -> tuple[str, str]:
        if self._work:
            return "generating", "its engine"
        if self._holdings.missing:
            return "downloading", self._holdings.problem or "the latest policy"
        if self._is_occupied():
            return "testing", "its engine's test against the terms"
        return "idle" if self._holdings.held else "waiting", offer.reason

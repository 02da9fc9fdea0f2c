"""Lends results to the operator's verifiers on other machines. They ask, so they need no open port."""

import logging
import secrets
from collections.abc import Collection
from itertools import accumulate

import numpy as np

from commonweight.coordinator.leases import Leases, OpenLease
from commonweight.coordinator.policies import Policies
from commonweight.coordinator.verifying import Batch, Verifying, turns_of
from commonweight.protocol.ids import Cid, PeerId
from commonweight.protocol.limits import MAX_POLICIES
from commonweight.protocol.messages import Refusal
from commonweight.protocol.reviews import MAX_CASE_TOKENS, Case, Exhibit, Review
from commonweight.protocol.tokens import pack_tokens
from commonweight.runtime.tasks import Change, now
from commonweight.verification.client import Replay

# After a loan's time another verifier may have its results too, and the first to answer counts.
_SHORTEST_LOAN_S = 30.0
_LONGEST_LOAN_S = 600.0
_WAIT_S = 5.0
_FETCHING_WAIT_S = 0.5

log = logging.getLogger(__name__)


class Reviews:
    def __init__(
        self, verifiers: Collection[PeerId], verifying: Verifying, leases: Leases, policies: Policies, change: Change
    ) -> None:
        self.verifiers = verifiers
        self.finished = False
        self._verifying = verifying
        self._leases = leases
        self._policies = policies
        self._change = change
        self._lent: dict[PeerId, tuple[int, Batch, float]] = {}
        self._loan_s: dict[PeerId, float] = {}

    async def answer(self, verifier: PeerId, review: Review) -> Case | Refusal:
        if verifier not in self.verifiers:
            return Refusal(f"Its operator has not listed {verifier} in `verification.verifiers`.")
        if verifier not in self._loan_s:
            self._loan_s[verifier] = _SHORTEST_LOAN_S
            log.info("Verifier %s has joined", verifier)
        self._take_in(verifier, review)

        def suits(lease: OpenLease) -> bool:
            return lease.policy.id in review.policies and _size(lease) <= MAX_CASE_TOKENS

        deadline = now() + (_WAIT_S if review.latest in review.policies else _FETCHING_WAIT_S)
        while not (batch := self._verifying.take(self._loan_s[verifier], suits)):
            wanted = self._wanted()
            if self.finished or next(iter(wanted), None) != review.latest or now() >= deadline:
                return Case(wanted, finished=self.finished)
            await self._change.wait(deadline - now())
        return self._lend(verifier, batch)

    def _lend(self, verifier: PeerId, batch: Batch) -> Case:
        fitting = sum(total <= MAX_CASE_TOKENS for total in accumulate(map(_size, batch)))
        batch, rest = batch[:fitting], batch[fitting:]
        self._verifying.give_back(rest)
        number = secrets.randbits(52)  # a count would start again with the coordinator, and match an old answer
        self._lent[verifier] = number, batch, now()
        exhibits = [
            Exhibit(pack_tokens(request.prompt), request.seed, request.temperature, pack_tokens(tokens))
            for request, tokens in zip(*turns_of(batch), strict=True)
        ]
        return Case(self._wanted(), number, batch[0].policy.id, exhibits)

    def _take_in(self, verifier: PeerId, review: Review) -> None:
        if verifier not in self._lent:
            return
        number, batch, lent_at = self._lent.pop(verifier)
        if review.case == number and list(map(len, review.found)) == [12 * len(turn) for turn in turns_of(batch)[1]]:
            rows = (np.frombuffer(found, "<f4").reshape(3, -1).tolist() for found in review.found)
            self._verifying.hand_in(batch, [Replay(*row) for row in rows])
            self._loan_s[verifier] = min(max(2 * (now() - lent_at), _SHORTEST_LOAN_S), _LONGEST_LOAN_S)
        else:
            self._verifying.give_back(batch)

    def _wanted(self) -> list[Cid]:
        latest = self._policies.latest
        return [latest.id, *sorted(self._leases.policies_in_use() - {latest.id})][:MAX_POLICIES] if latest else []


def _size(lease: OpenLease) -> int:
    return sum(turn.size for turn in lease.grant.turns)

"""Shares results out between the verifiers, a policy at a time, and settles their leases.

Only the first verifier of this machine can end in a ban: whatever would, it replays again, alone.

Lends results to the operator's verifiers on other machines. They ask, so they need no open port.
"""

import asyncio
import logging
import math
import secrets
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate, islice

import numpy as np

from commonweight.coordinator.dispatcher import Dispatcher, OpenLease
from commonweight.coordinator.publisher import Publisher
from commonweight.errors import CommonweightError, DamageError, WorkerError
from commonweight.protocol.ids import Cid, PeerId
from commonweight.protocol.limits import MAX_POLICIES
from commonweight.protocol.messages import Outcome, Refusal
from commonweight.protocol.reviews import MAX_CASE_TOKENS, Case, Exhibit, Review
from commonweight.protocol.tokens import pack_tokens, unpack_tokens
from commonweight.rollout.interface import TurnRequest
from commonweight.runtime.tasks import Change, now, run_together
from commonweight.verification.checks import Finding, check_replay
from commonweight.verification.client import Replay, VerifierClient
from commonweight.weights.store import Policy, file_id

Batch = list[OpenLease]

_LEASES_PER_CALL = 16
_NEWCOMERS_SHARE = 0.25
_MAX_FAILURES_IN_A_ROW = 5


# After a loan's time another verifier may have its results too, and the first to answer counts.
_SHORTEST_LOAN_S = 30.0
_LONGEST_LOAN_S = 600.0
_WAIT_S = 5.0
_FETCHING_WAIT_S = 0.5


log = logging.getLogger(__name__)


class VerifierPool:
    def __init__(
        self, replayers: Sequence[VerifierClient], leases: Dispatcher, policies: Publisher, change: Change
    ) -> None:
        self._replayers = replayers
        self._leases = leases
        self._policies = policies
        self._change = change
        self._taken_until: dict[Cid, float] = {}
        self._replayed_elsewhere: asyncio.Queue[tuple[Batch, list[Replay]]] = asyncio.Queue()
        self._sound_checksums: OrderedDict[Cid, bytes] = OrderedDict()
        self._newcomers_lead = 0.0  # in tokens, over their share

    async def run(self) -> None:
        await run_together(*map(self._keep_busy, self._replayers), self._settle_from_elsewhere())

    def take(self, seconds: float = math.inf, suits: Callable[[OpenLease], bool] = lambda _: True) -> Batch:
        """Results on one policy, which nobody else is given for `seconds`.

        Keys are free, so newcomers get only their share of the tokens while established nodes wait.
        """
        at, waiting = now(), self._leases.to_verify
        self._taken_until = {cid: until for cid, until in self._taken_until.items() if cid in waiting and at < until}
        if not (backlog := [lease for cid, lease in waiting.items() if cid not in self._taken_until and suits(lease)]):
            return []
        newcomers_turn = self._newcomers_lead <= 0
        first = next((lease for lease in backlog if lease.by_newcomer == newcomers_turn), backlog[0])
        alike = (lease for lease in backlog if lease.policy is first.policy and lease.by_newcomer == first.by_newcomer)
        share = math.ceil(len(backlog) / len(self._replayers))
        batch = list(islice(alike, min(share, _LEASES_PER_CALL)))
        if first.by_newcomer == newcomers_turn:
            self._charge(batch)
        self._taken_until |= {lease.signed.id: at + seconds for lease in batch}
        return batch

    def give_back(self, batch: Batch) -> None:
        for lease in batch:
            self._taken_until.pop(lease.signed.id, None)
        self._change.notify()

    def hand_in(self, batch: Batch, replays: list[Replay]) -> None:
        self._replayed_elsewhere.put_nowait((batch, replays))

    async def _keep_busy(self, replayer: VerifierClient) -> None:
        failures = 0
        while True:
            while not (batch := self.take()):
                await self._change.wait(min(self._taken_until.values(), default=math.inf) - now())
            findings = await self._replay(replayer, batch)
            for lease, finding in zip(batch, findings, strict=True):
                await self._settle(lease, finding, second_hand=replayer is not self._replayers[0])
            failures = failures + 1 if all(each.outcome is Outcome.UNCHECKED for each in findings) else 0
            if failures == _MAX_FAILURES_IN_A_ROW:
                raise CommonweightError(f"Verification failed {failures} times in a row: {findings[0].reason}")

    async def _settle_from_elsewhere(self) -> None:
        while True:
            batch, replays = await self._replayed_elsewhere.get()
            for lease, finding in zip(batch, _findings(batch, replays), strict=True):
                await self._settle(lease, finding, second_hand=True)

    def _charge(self, batch: Batch) -> None:
        tokens = sum(turn.size for lease in batch for turn in lease.grant.turns)
        self._newcomers_lead += tokens * (batch[0].by_newcomer - _NEWCOMERS_SHARE)

    async def _settle(self, lease: OpenLease, finding: Finding, second_hand: bool) -> None:
        standings, node = self._leases.standings, lease.grant.node
        if lease.signed.id not in self._leases.open:
            return  # a ban, or another verifier, ended it while it was being replayed
        outcome = standings.assess(node, finding).outcome
        if outcome is Outcome.REJECTED or (second_hand and outcome is not Outcome.ACCEPTED):
            # A ban must not rest on one pass of our own hardware, on a damaged file, or on the rest of a batch.
            await self._check_own_weights(lease.policy)
            if lease.by_newcomer and any(not other.by_newcomer for other in self._leases.to_verify.values()):
                self._charge([lease])
            [finding] = await self._replay(self._replayers[0], [lease])
        self._leases.settle(lease, standings.assess(node, finding))

    async def _check_own_weights(self, policy: Policy) -> None:
        """Hashing the shards is slow, so it is done only if the weights in memory aren't known to have come of that."""
        replayer, known = self._replayers[0], self._sound_checksums.get(policy.id)
        with self._policies.pinned(policy) as files:
            if known and known == await replayer.checksum(files):
                return
            for path in files.shards:
                if await asyncio.to_thread(file_id, path) != path.name:
                    raise DamageError(f"The shard {path} is damaged; check the disk. The same command writes it anew.")
            await replayer.forget_policy()
            self._sound_checksums[policy.id] = await replayer.checksum(files)
        if len(self._sound_checksums) > MAX_POLICIES:
            self._sound_checksums.popitem(last=False)

    async def _replay(self, replayer: VerifierClient, batch: Batch) -> list[Finding]:
        try:
            with self._policies.pinned(batch[0].policy) as files:
                replays = await replayer.replay(files, *turns_of(batch))
        except WorkerError as error:
            log.warning("%s Its results will be leased again.", error)
            return [Finding(Outcome.UNCHECKED, "the verifier crashed")] * len(batch)
        return _findings(batch, replays)


def turns_of(batch: Batch) -> tuple[list[TurnRequest], list[list[int]]]:
    """What was asked for, and the tokens that came back."""
    requests = [
        TurnRequest(prompt, turn.seed, lease.signed.message.temperature, turn.max_tokens, turn.stop)
        for lease in batch
        for prompt, turn in zip(lease.prompts, lease.signed.message.turns, strict=True)
    ]
    results = [lease.result.message for lease in batch if lease.result]
    return requests, [unpack_tokens(turn.tokens) for result in results for turn in result.turns]


def _findings(batch: Batch, replays: list[Replay]) -> list[Finding]:
    rest = iter(replays)
    return [
        check_replay(lease.result.message, list(islice(rest, len(lease.grant.turns))), lease.terms.thresholds)
        for lease in batch
        if lease.result
    ]


class RemoteVerifiers:
    def __init__(
        self,
        verifiers: Collection[PeerId],
        verifying: VerifierPool,
        leases: Dispatcher,
        policies: Publisher,
        change: Change,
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

"""Shares results out between the verifiers, a policy at a time, and settles their leases.

Only the first verifier of this machine can end in a ban: whatever would, it replays again, alone.
"""

import asyncio
import logging
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import islice

from commonweight.coordinator.leases import Leases, OpenLease
from commonweight.coordinator.policies import Policies
from commonweight.errors import CommonweightError, DamageError, WorkerError
from commonweight.model.worker import PolicyWorker
from commonweight.protocol.ids import Cid
from commonweight.protocol.limits import MAX_POLICIES
from commonweight.protocol.messages import Outcome
from commonweight.protocol.tokens import unpack_tokens
from commonweight.rollout.interface import TurnRequest
from commonweight.runtime.tasks import Change, now, run_together
from commonweight.verification.checks import Finding, check_replay
from commonweight.verification.client import Replay
from commonweight.weights.store import Policy, file_id

Batch = list[OpenLease]

_LEASES_PER_CALL = 16
_NEWCOMERS_SHARE = 0.25
_MAX_FAILURES_IN_A_ROW = 5

log = logging.getLogger(__name__)


class Verifying:
    def __init__(self, replayers: Sequence[PolicyWorker], leases: Leases, policies: Policies, change: Change) -> None:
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

    async def _keep_busy(self, replayer: PolicyWorker) -> None:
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
        outcome = standings.judge(node, finding).outcome
        if outcome is Outcome.REJECTED or (second_hand and outcome is not Outcome.ACCEPTED):
            # A ban must not rest on one pass of our own hardware, on a damaged file, or on the rest of a batch.
            await self._check_own_weights(lease.policy)
            if lease.by_newcomer and any(not other.by_newcomer for other in self._leases.to_verify.values()):
                self._charge([lease])
            [finding] = await self._replay(self._replayers[0], [lease])
        self._leases.settle(lease, standings.judge(node, finding))

    async def _check_own_weights(self, policy: Policy) -> None:
        """Hashing the shards is slow, so it is done only if the weights in memory aren't known to have come of that."""
        replayer, known = self._replayers[0], self._sound_checksums.get(policy.id)
        with self._policies.pinned(policy) as files:
            if known and known == await replayer.call_on(files, "checksum", returns=bytes):
                return
            for path in files.shards:
                if await asyncio.to_thread(file_id, path) != path.name:
                    raise DamageError(f"The shard {path} is damaged; check the disk. The same command writes it anew.")
            await replayer.forget_policy()
            self._sound_checksums[policy.id] = await replayer.call_on(files, "checksum", returns=bytes)
        if len(self._sound_checksums) > MAX_POLICIES:
            self._sound_checksums.popitem(last=False)

    async def _replay(self, replayer: PolicyWorker, batch: Batch) -> list[Finding]:
        try:
            with self._policies.pinned(batch[0].policy) as files:
                replays = await replayer.call_on(files, "replay", *turns_of(batch), returns=list[Replay])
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

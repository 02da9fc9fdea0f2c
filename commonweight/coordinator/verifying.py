"""Feeds results to the verifier's process, a policy at a time, and settles their leases."""

import asyncio
import logging
from collections import deque
from itertools import islice

from commonweight.coordinator.leases import Leases, OpenLease
from commonweight.coordinator.policies import Policies
from commonweight.errors import CommonweightError, DamageError, WorkerError
from commonweight.protocol.ids import Cid
from commonweight.protocol.limits import MAX_POLICIES
from commonweight.protocol.messages import Outcome
from commonweight.protocol.tokens import unpack_tokens
from commonweight.rollout.interface import TurnRequest
from commonweight.rollout.policy_worker import PolicyWorker
from commonweight.runtime.tasks import Change
from commonweight.verification.checks import Finding, check_replay
from commonweight.verification.interface import Replay
from commonweight.weights.store import Policy, file_id

_LEASES_PER_CALL = 16
_NEWCOMERS_SHARE = 0.25
_MAX_FAILURES_IN_A_ROW = 5

log = logging.getLogger(__name__)


class Verifying:
    def __init__(self, replayer: PolicyWorker, leases: Leases, policies: Policies, change: Change) -> None:
        self._replayer = replayer
        self._leases = leases
        self._policies = policies
        self._change = change
        self._found_sound: deque[Cid] = deque(maxlen=MAX_POLICIES)
        self._newcomers_lead = 0.0  # in tokens, over their share

    async def run(self) -> None:
        failures = 0
        while True:
            while not self._leases.to_verify:
                await self._change.wait()
            batch = self._next_batch()
            findings = await self._findings(batch)
            for lease, finding in zip(batch, findings, strict=True):
                await self._settle(lease, finding)
            failures = failures + 1 if all(each.outcome is Outcome.UNCHECKED for each in findings) else 0
            if failures == _MAX_FAILURES_IN_A_ROW:
                raise CommonweightError(f"Verification failed {failures} times in a row: {findings[0].reason}")

    def _next_batch(self) -> list[OpenLease]:
        """Keys are free, so newcomers get only their share of the tokens while established nodes wait."""
        backlog = self._leases.to_verify.values()
        newcomers_turn = self._newcomers_lead <= 0
        first = next((lease for lease in backlog if lease.by_newcomer == newcomers_turn), next(iter(backlog)))
        alike = (lease for lease in backlog if lease.policy is first.policy and lease.by_newcomer == first.by_newcomer)
        batch = list(islice(alike, _LEASES_PER_CALL))
        if first.by_newcomer == newcomers_turn:
            self._charge(batch)
        return batch

    def _charge(self, batch: list[OpenLease]) -> None:
        tokens = sum(turn.size for lease in batch for turn in lease.grant.turns)
        self._newcomers_lead += tokens * (batch[0].by_newcomer - _NEWCOMERS_SHARE)

    async def _settle(self, lease: OpenLease, finding: Finding) -> None:
        standings, node = self._leases.standings, lease.grant.node
        if lease.signed.id not in self._leases.open:
            return  # a ban ended it while it was being replayed
        if standings.judge(node, finding).outcome is Outcome.REJECTED:
            # A ban must not rest on one pass of our own hardware, on a damaged file, or on the rest of a batch.
            await self._check_own_weights(lease.policy)
            if lease.by_newcomer and any(not other.by_newcomer for other in self._leases.to_verify.values()):
                self._charge([lease])
            [finding] = await self._findings([lease])
        self._leases.settle(lease, standings.judge(node, finding))

    async def _check_own_weights(self, policy: Policy) -> None:
        if policy.id in self._found_sound:
            return
        with self._policies.pinned(policy) as files:
            for path in files.shards:
                if await asyncio.to_thread(file_id, path) != path.name:
                    raise DamageError(f"The shard {path} is damaged; check the disk. The same command writes it anew.")
        self._found_sound.append(policy.id)

    async def _findings(self, batch: list[OpenLease]) -> list[Finding]:
        results = [lease.result.message for lease in batch if lease.result]
        requests = [
            TurnRequest(prompt, turn.seed, lease.signed.message.temperature, turn.max_tokens, turn.stop)
            for lease in batch
            for prompt, turn in zip(lease.prompts, lease.signed.message.turns, strict=True)
        ]
        tokens = [unpack_tokens(turn.tokens) for result in results for turn in result.turns]
        try:
            with self._policies.pinned(batch[0].policy) as files:
                replays = iter(await self._replayer.call_on(files, "replay", requests, tokens, returns=list[Replay]))
        except WorkerError as error:
            log.warning("%s Its results will be leased again.", error)
            return [Finding(Outcome.UNCHECKED, "the verifier crashed")] * len(batch)
        return [
            check_replay(result, list(islice(replays, len(result.turns))), lease.terms.thresholds)
            for lease, result in zip(batch, results, strict=True)
        ]

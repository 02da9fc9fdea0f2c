"""Shares results among the verifiers, on this machine and on others, and turns their replays into findings.

Only this machine's first verifier can cause a ban: whatever would end in one, it replays again, alone.
"""

import asyncio
import logging
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice

from commonweight.coordinator.nodes import Nodes
from commonweight.coordinator.publisher import Publisher
from commonweight.coordinator.scheduler import Grant
from commonweight.errors import CommonweightError, DamageError, WorkerError
from commonweight.model.worker import find_damaged
from commonweight.protocol.envelope import Signed
from commonweight.protocol.ids import Cid
from commonweight.protocol.limits import MAX_POLICIES
from commonweight.protocol.messages import Lease, Outcome, Result, Terms
from commonweight.protocol.reviews import MAX_CASE_RESULTS, MAX_CASE_TOKENS
from commonweight.protocol.tokens import unpack_tokens
from commonweight.rollout.interface import TurnRequest
from commonweight.runtime.tasks import Change, now, run_together
from commonweight.verification.checks import Finding, check_replay
from commonweight.verification.client import Replay, VerifierClient
from commonweight.weights.store import Policy

Settle = Callable[[Cid, Finding], None]

_NEWCOMERS_SHARE = 0.25
_MAX_FAILURES_IN_A_ROW = 5

log = logging.getLogger(__name__)


@dataclass(eq=False, frozen=True)
class Submission:
    """A result of the right shape that awaits its replay. `prompts` has each turn's, in full."""

    lease: Signed[Lease]
    result: Result
    grant: Grant
    prompts: list[list[int]]
    policy: Policy
    terms: Terms

    @property
    def size(self) -> int:
        return sum(turn.size for turn in self.grant.turns)


class VerifierPool:
    """Owns the results that await a replay. `changed` fires when there is another to take."""

    def __init__(self, verifiers: Sequence[VerifierClient], nodes: Nodes, publisher: Publisher) -> None:
        self.changed = Change()
        self._verifiers = verifiers
        self._nodes = nodes
        self._publisher = publisher
        self._waiting: dict[Cid, Submission] = {}  # by lease, in the order that they came
        self._taken_until: dict[Cid, float] = {}
        self._replayed_elsewhere: asyncio.Queue[tuple[list[Submission], list[Replay]]] = asyncio.Queue()
        self._sound_checksums: OrderedDict[Cid, bytes] = OrderedDict()
        self._newcomers_lead = 0.0  # in tokens, over their share

    @property
    def waiting_results(self) -> int:
        return len(self._waiting)

    @property
    def busy_share(self) -> float:
        """The share of the verifiers that are at work just now."""
        return float(bool(self._taken_until))

    def submit(self, submission: Submission) -> None:
        self._waiting[submission.lease.id] = submission
        self.changed.notify()

    def withdraw(self, lease: Cid) -> None:
        """Forget the result of a lease that has ended."""
        self._waiting.pop(lease, None)
        self._taken_until.pop(lease, None)

    async def run(self, settle: Settle) -> None:
        """Keep the local verifiers busy, and call `settle` with each lease's final finding."""
        local = (self._keep_busy(verifier, settle) for verifier in self._verifiers)
        await run_together(*local, self._settle_from_elsewhere(settle))

    def take(self, seconds: float = math.inf, suits: Callable[[Submission], bool] = lambda _: True) -> list[Submission]:
        """Return a batch of results on one policy, which no other verifier is given for `seconds`.

        Keys are free, so newcomers get only their share of the tokens while established nodes wait.
        """
        at = now()
        self._taken_until = {lease: until for lease, until in self._taken_until.items() if at < until}
        free = [each for lease, each in self._waiting.items() if lease not in self._taken_until and suits(each)]
        if not free:
            return []
        newcomers_turn = self._newcomers_lead <= 0
        first = next((each for each in free if each.grant.by_newcomer == newcomers_turn), free[0])
        by_newcomer = first.grant.by_newcomer
        alike = (each for each in free if each.policy is first.policy and each.grant.by_newcomer == by_newcomer)
        batch = list(islice(alike, min(math.ceil(len(free) / len(self._verifiers)), MAX_CASE_RESULTS)))
        del batch[sum(total <= MAX_CASE_TOKENS for total in accumulate(each.size for each in batch)) :]
        if by_newcomer == newcomers_turn:
            self._charge(batch)
        self._taken_until |= {each.lease.id: at + seconds for each in batch}
        return batch

    def give_back(self, batch: list[Submission]) -> None:
        """Let other verifiers take results that were not replayed."""
        for each in batch:
            self._taken_until.pop(each.lease.id, None)
        self.changed.notify()

    def hand_in(self, batch: list[Submission], replays: list[Replay]) -> None:
        """Queue a remote verifier's replays to be judged."""
        self._replayed_elsewhere.put_nowait((batch, replays))

    async def _keep_busy(self, verifier: VerifierClient, settle: Settle) -> None:
        failures = 0
        while True:
            while not (batch := self.take()):
                await self.changed.wait(min(self._taken_until.values(), default=math.inf) - now())
            findings = await self._replay(verifier, batch)
            await self._settle(batch, findings, settle, second_hand=verifier is not self._verifiers[0])
            failures = failures + 1 if all(each.outcome is Outcome.UNCHECKED for each in findings) else 0
            if failures == _MAX_FAILURES_IN_A_ROW:
                raise CommonweightError(f"Verification failed {failures} times in a row: {findings[0].reason}")

    async def _settle_from_elsewhere(self, settle: Settle) -> None:
        while True:
            batch, replays = await self._replayed_elsewhere.get()
            await self._settle(batch, _findings(batch, replays), settle, second_hand=True)

    async def _settle(self, batch: list[Submission], found: list[Finding], settle: Settle, second_hand: bool) -> None:
        """Settle each result. A rejection is confirmed first, and so is any doubt of a `second_hand` verifier's."""
        for submission, finding in zip(batch, found, strict=True):
            if submission.lease.id not in self._waiting:
                continue  # a ban, or another verifier, ended it while it was being replayed
            node = submission.grant.node
            outcome = self._nodes.assess(node, finding).outcome
            if outcome is Outcome.REJECTED or (second_hand and outcome is not Outcome.ACCEPTED):
                finding = await self._confirm(submission)
            settle(submission.lease.id, self._nodes.assess(node, finding))

    async def _confirm(self, submission: Submission) -> Finding:
        """Replay a result again, alone: a ban must not rest on one pass, a damaged file, or the rest of a batch."""
        await self._check_own_weights(submission.policy)
        if submission.grant.by_newcomer and any(not other.grant.by_newcomer for other in self._waiting.values()):
            self._charge([submission])
        [finding] = await self._replay(self._verifiers[0], [submission])
        return finding

    async def _check_own_weights(self, policy: Policy) -> None:
        """Make sure that the first verifier holds the policy's true weights. Raises `DamageError` for a bad shard.

        Hashing shards is slow, so it is skipped while the weights in memory have the checksum of a hashed load.
        """
        verifier, known = self._verifiers[0], self._sound_checksums.get(policy.id)
        with self._publisher.pinned(policy) as files:
            if known and known == await verifier.checksum(files):
                return
            if damaged := await find_damaged(files.shards):
                raise DamageError(
                    f"The shard {damaged[0]} is damaged; check the disk. The same command writes it anew."
                )
            await verifier.forget_policy()
            self._sound_checksums[policy.id] = await verifier.checksum(files)
        if len(self._sound_checksums) > MAX_POLICIES:
            self._sound_checksums.popitem(last=False)

    async def _replay(self, verifier: VerifierClient, batch: list[Submission]) -> list[Finding]:
        try:
            with self._publisher.pinned(batch[0].policy) as files:
                replays = await verifier.replay(files, *_turns_of(batch))
        except WorkerError as error:
            log.warning("%s Its results will be leased again.", error)
            return [Finding(Outcome.UNCHECKED, "the verifier crashed")] * len(batch)
        return _findings(batch, replays)

    def _charge(self, batch: list[Submission]) -> None:
        self._newcomers_lead += sum(each.size for each in batch) * (batch[0].grant.by_newcomer - _NEWCOMERS_SHARE)


def _turns_of(batch: list[Submission]) -> tuple[list[TurnRequest], list[list[int]]]:
    """Return what each turn asked for, and the tokens that came back."""
    requests = [
        TurnRequest(prompt, turn.seed, each.lease.message.temperature, turn.max_tokens, turn.stop, turn.start)
        for each in batch
        for prompt, turn in zip(each.prompts, each.lease.message.turns, strict=True)
    ]
    return requests, [unpack_tokens(turn.tokens) for each in batch for turn in each.result.turns]


def _findings(batch: list[Submission], replays: list[Replay]) -> list[Finding]:
    rest = iter(replays)
    return [check_replay(each.result, list(islice(rest, len(each.prompts))), each.terms.thresholds) for each in batch]

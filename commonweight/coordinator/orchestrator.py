"""The run's main loop. Generation, verification, training and weight transfer all overlap from here.

What a run is waiting for, in words. A run that is alive but going nowhere says why.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from commonweight.coordinator.buffer import QueuedGroup, RolloutBuffer
from commonweight.coordinator.config import RunConfig
from commonweight.coordinator.dispatcher import Dispatcher
from commonweight.coordinator.episodes import GroupRunner
from commonweight.coordinator.evaluation import Evaluator
from commonweight.coordinator.folder import RunIdentity
from commonweight.coordinator.preparation import Parts
from commonweight.coordinator.publisher import Publisher
from commonweight.coordinator.server import CoordinatorServer
from commonweight.coordinator.tasks import TaskRunner
from commonweight.coordinator.terms import Calibrator
from commonweight.coordinator.training import Checkpoints, Training
from commonweight.coordinator.verifier_pool import RemoteVerifiers, VerifierPool
from commonweight.errors import CommonweightError, InterruptedCallError
from commonweight.ledger.reader import Presence
from commonweight.ledger.status import FINISHED
from commonweight.ledger.writer import Ledger
from commonweight.model.config import longest_turn
from commonweight.protocol.messages import FULL_WEIGHTS, LORA
from commonweight.runtime.tasks import Change, Spawn, in_background, now
from commonweight.weights.store import Policy, Store

_TICK_S = 1.0
_PRESENCE_S_PER_NODE = 0.01
_REMINDER_S = 30.0
_FAREWELL_S = 15.0


_MANY_FLAT_GROUPS = 8

log = logging.getLogger(__name__)


class Orchestrator:
    def __init__(self, config: RunConfig, parts: Parts, charter: RunIdentity, folder: Path, ledger: Ledger) -> None:
        self._config = config
        self._parts = parts
        self._ledger = ledger
        self._signer = charter.signer
        self._change = change = Change()
        signer = charter.signer
        kind = LORA if config.train.lora else FULL_WEIGHTS
        self._policies = policies = Publisher(Store(folder), ledger, signer, config.train.max_lag, kind)
        self._leases = leases = Dispatcher(ledger, signer, change, now)
        self._calibrating = Calibrator(config, parts, charter, policies, leases, ledger, change)
        self._verifying = VerifierPool(parts.replayers, leases, policies, change)
        self._reviews = RemoteVerifiers(config.verification.verifiers, self._verifying, leases, policies, change)
        self._training = Training(config, parts.trainer, folder, Checkpoints(folder), ledger, policies)
        self._batcher = RolloutBuffer(config.train, 0, config.steps, leases.tasks_at_risk)
        self._collecting: TaskRunner | None = None
        self.desk = CoordinatorServer(
            signer,
            charter.delegation,
            self._calibrating,
            self._reviews,
            ledger,
            leases,
            policies,
            change,
            config.verification.invite_only,
        )
        self._state = "starting"
        self._trainer_is_busy = True
        self._stopping = False
        self._failure: CommonweightError | None = None

    @property
    def step(self) -> int:
        return self._batcher.step

    def stop(self) -> bool:
        """Ask `run` to save a checkpoint and return. False if nothing would be lost by cancelling it instead."""
        if self._state not in ("training", "evaluating", "stopping"):
            return False
        log.info("Stopping once the checkpoint is saved; a second Ctrl-C stops at once.")
        self._state, self._stopping = "stopping", True
        self._parts.trainer.interrupt()
        self._change.notify()
        return True

    async def run(self) -> None:
        self._leases.close_all()
        try:
            async with in_background(self._stop_on_failure(self._verifying.run()), self.desk.run(), self._keep_time()):
                await self._learn(await self._start())
                if not self._stopping:
                    await self._say_farewell()
        finally:
            self._leases.close_all()
            self._ledger.seal(self._signer.sign)
        if self._failure:
            raise self._failure
        if not self._stopping:
            self._ledger.set_activity(FINISHED, "nothing")

    async def _stop_on_failure(self, part: Awaitable[None]) -> None:
        """When the data, a reward or the verifier fails, the trainer's work is still worth a checkpoint."""
        try:
            await part
        except CommonweightError as error:
            self._failure = error
            self.stop()

    async def _start(self) -> Policy:
        checkpoint = await self._training.restore()
        self._batcher.step = checkpoint or 0
        if checkpoint is None and self._parts.warm_up:
            self._state = "warming up"
            await self._training.warm_up(self._parts.warm_up)
        policy = await self._training.publish_start(checkpoint)
        self._state = "training"
        return policy

    async def _learn(self, start: Policy) -> None:
        config, ledger, standings = self._config, self._ledger, self._leases.standings
        player = GroupRunner(self._leases.request, longest_turn(start.message.config))
        evaluating = Evaluator(config, self._parts.curriculum, player, ledger)
        self._collecting = collecting = TaskRunner(
            self._parts.curriculum, config.sampling, player, self._batcher, standings, ledger, self._change
        )
        async with in_background(
            *map(self._stop_on_failure, (collecting.run(), self._calibrating.run()))
        ) as background:
            evaluate = partial(self._evaluate_if_due, evaluating, background)
            evaluate(ledger.policy_at(0))
            with suppress(InterruptedCallError):
                await self._take_steps(collecting, evaluate)
            if not self._stopping:
                self._state = "evaluating"
                evaluate(self._policies.latest)
            await self._training.save_checkpoint(self._batcher.step)
            self._trainer_is_busy = False
            while self.desk.pinned and not self._stopping:
                await self._change.wait()

    async def _take_steps(self, collecting: TaskRunner, evaluate: Callable[[Policy | None], None]) -> None:
        batcher = self._batcher
        # The first checkpoint spares a resume the warm-up.
        if self._config.warmup:
            await self._training.save_checkpoint(batcher.step)
        while batcher.step < self._config.steps and (batch := await self._next_batch(collecting)):
            await self._training.step(batcher, batch)
            if batcher.step < self._config.steps:
                evaluate(self._policies.latest)
            self._policies.prune(self._leases.policies_in_use() | self.desk.pinned)
            self._change.notify()
            if batcher.step % self._config.train.checkpoint_every == 0:
                await self._training.save_checkpoint(batcher.step)

    async def _next_batch(self, collecting: TaskRunner) -> list[QueuedGroup] | None:
        self._trainer_is_busy = False
        batch = None
        while not batch and not self._stopping:
            collecting.retry_unusable_groups()
            if not (batch := self._batcher.take(now())):
                await self._change.wait(_TICK_S)
        self._trainer_is_busy = True
        return batch

    def _evaluate_if_due(self, evaluating: Evaluator, background: Spawn, policy: Policy | None) -> None:
        async def evaluate(policy: Policy) -> None:
            await evaluating.evaluate(policy)
            self.desk.pinned.discard(policy.id)
            self._change.notify()

        if policy and evaluating.is_due(policy) and self._policies.reopen(policy):
            self.desk.pinned.add(policy.id)
            background(evaluate(policy))

    async def _say_farewell(self) -> None:
        """Let nodes collect their last verdicts, and learn that the run is over."""
        self._leases.close_all()
        self.desk.finished = self._reviews.finished = True
        self._change.notify()
        with suppress(TimeoutError):
            async with asyncio.timeout(_FAREWELL_S):
                while self._leases.roster:
                    await self._change.wait()

    async def _keep_time(self) -> None:
        """Follow `peers`, expire leases, sign a head, and keep saying what the run is waiting for."""
        said, reminded_at, step = None, now(), self._batcher.step
        outside_changes, presence_due = None, 0.0
        while True:
            if outside_changes != (outside_changes := self._ledger.outside_changes()):
                self.desk.follow_operator()
            self._leases.expire()
            self.desk.seal()
            if now() >= presence_due:
                self._ledger.set_presence(self._presence())
                presence_due = now() + _TICK_S + _PRESENCE_S_PER_NODE * len(self._leases.roster)
            activity = self._state, diagnose(self._snapshot())
            if activity != said:
                self._ledger.set_activity(*(said := activity))
            if step != self._batcher.step or self._trainer_is_busy:
                reminded_at, step = now(), self._batcher.step
            elif now() - reminded_at > _REMINDER_S:
                log.info("Waiting for %s", activity[1])
                reminded_at = now()
            await asyncio.sleep(_TICK_S)

    def _presence(self) -> list[Presence]:
        steps = {cid: policy.message.step for cid, policy in self._policies.leasable.items()}
        return [
            Presence(
                node,
                visitor.name,
                visitor.engine,
                visitor.tokens_per_second,
                max((steps[cid] for cid in visitor.policies if cid in steps), default=None),
            )
            for node, visitor in self._leases.roster
        ]

    def _snapshot(self) -> "Snapshot":
        to_verify = len(self._leases.to_verify)
        return Snapshot(
            state=self._state,
            trainer_is_busy=self._trainer_is_busy,
            nodes=sum(1 for _ in self._leases.roster),
            calibrated=self._calibrating.step is not None,
            bans_paused=self._leases.standings.paused,
            banned=len(self._leases.standings.bans),
            generating=len(self._leases.open) - to_verify,
            to_verify=to_verify,
            queued=self._batcher.queued,
            needed=self._config.train.groups_per_step,
            flat_in_a_row=self._collecting.flat_in_a_row if self._collecting else 0,
        )


@dataclass(frozen=True)
class Snapshot:
    state: str
    trainer_is_busy: bool
    nodes: int
    calibrated: bool
    bans_paused: bool
    banned: int
    generating: int
    to_verify: int
    queued: int
    needed: int
    flat_in_a_row: int


def diagnose(run: Snapshot) -> str:
    if run.trainer_is_busy:
        return {"starting": "the model to load", "warming up": "the warm-up"}.get(run.state, "the trainer")
    if not run.nodes and not run.to_verify:
        return f"an honest node to join ({run.banned} banned so far)" if run.banned else "a node to join"
    if not run.calibrated:
        return "the verifier to calibrate its thresholds"
    if run.bans_paused:
        return "a look at the verifier: most established nodes drift from it together, so bans are paused"
    if run.flat_in_a_row >= _MANY_FLAT_GROUPS:
        return (
            f"rewards that differ within a group: in the last {run.flat_in_a_row} they were all equal, "
            "so the problems may be too hard or too easy, or the reward broken"
        )
    goal = "for the evaluation" if run.state == "evaluating" else f"({run.queued} of {run.needed} groups are ready)"
    if run.to_verify > run.generating:
        return f"the verifier to replay {run.to_verify} results {goal}"
    if run.generating:
        return f"nodes to answer {run.generating} leases {goal}"
    return f"nodes to fetch the policy and take leases {goal}"

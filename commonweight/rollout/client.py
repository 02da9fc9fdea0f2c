"""Runs an engine in its own process, and adds turns to its running batch. Importing this does not import torch."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Self

from commonweight.errors import CommonweightError, WorkerError
from commonweight.model.config import PolicyFiles
from commonweight.model.worker import PolicyWorker
from commonweight.rollout.choice import ENGINES
from commonweight.rollout.interface import Advance, EngineInfo, EngineSettings, SampledTurn, TurnRequest
from commonweight.runtime.tasks import Change
from commonweight.runtime.workers import despite_crashes

_ADVANCE_S = 0.25  # the longest that a new turn waits to join the batch, and a finished one to leave it
_MAX_FAILURES_IN_A_ROW = 3


@dataclass(eq=False)
class _Submission:
    """The turns of one call to `sample`, by id."""

    policy: PolicyFiles
    unsampled: dict[int, TurnRequest]
    sampled: dict[int, SampledTurn] = field(default_factory=dict)
    done: asyncio.Future[None] = field(default_factory=asyncio.Future)


class EngineClient:
    """Owns an engine's process and the turns in it. Enter it to start the process, and keep `run` going to `sample`.

    `engine` is one of `ENGINES`, or names an `Engine` as "module:Class". `on_tokens` is told how many tokens each
    advance of the batch has sampled. A process that crashes is replaced, and its turns start again from their seeds.
    """

    info: EngineInfo  # read again after each load, since the engine's capacity depends on the model

    def __init__(
        self, engine: str, settings: EngineSettings, on_tokens: Callable[[int], None] = lambda tokens: None
    ) -> None:
        self._worker = engine_worker(engine, settings)
        self._on_tokens = on_tokens
        self._submissions: list[_Submission] = []
        self._submitted = Change()
        self._tickets = count()
        self._in_batch: set[int] = set()
        self._failures = 0

    async def __aenter__(self) -> Self:
        try:
            await despite_crashes(self._start)
        except BaseException:
            await self._worker.stop()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._worker.stop()

    async def preload(self, policy: PolicyFiles) -> None:
        """Load `policy` now, so that its first turn need not wait for that. Call it before `run`."""
        await despite_crashes(partial(self._load, policy))

    async def sample(self, policy: PolicyFiles, requests: list[TurnRequest]) -> list[SampledTurn]:
        """Return one turn for each request, in order. Cancelling the call takes its turns out of the batch."""
        if not requests:
            return []
        submission = _Submission(policy, {next(self._tickets): request for request in requests})
        self._submissions.append(submission)
        self._submitted.notify()
        try:
            await submission.done
        finally:
            self._submissions.remove(submission)
        return [turn for _, turn in sorted(submission.sampled.items())]

    async def run(self) -> None:
        """Generate the submitted turns until cancelled. Raises `WorkerError` if the engine keeps failing.

        A batch has one policy: that of the oldest submission, for as long as any turn needs it. An error fails every
        submission on that policy, and no other.
        """
        while True:
            while not (pending := self._pending()):
                await self._submitted.wait()
            policy = pending[0].policy
            try:
                await despite_crashes(partial(self._generate, policy))
            except CommonweightError as error:
                self._failures += isinstance(error, WorkerError)
                if self._failures == _MAX_FAILURES_IN_A_ROW:
                    raise
                for submission in self._pending(policy):
                    submission.done.set_exception(error)

    async def _generate(self, policy: PolicyFiles) -> None:
        """Advance the batch until no turn on `policy` is left. Turns join and leave it between advances."""
        await self._load(policy)
        await self._drop(self._in_batch)  # after a failure, every turn starts again
        while True:
            wanted = {turn_id: request for each in self._pending(policy) for turn_id, request in each.unsampled.items()}
            await self._drop(self._in_batch - wanted.keys())
            if not wanted:
                return
            if new := {turn_id: request for turn_id, request in wanted.items() if turn_id not in self._in_batch}:
                self._in_batch |= new.keys()
                await self._worker.call("start", new)
            self._collect(await self._worker.call("advance", _ADVANCE_S, returns=Advance))

    def _collect(self, advance: Advance) -> None:
        """Give each finished turn to its submission, and wake the callers whose turns are all there."""
        self._on_tokens(advance.tokens)
        self._in_batch -= advance.finished.keys()
        for submission in self._pending():
            for turn_id in submission.unsampled.keys() & advance.finished.keys():
                del submission.unsampled[turn_id]
                submission.sampled[turn_id] = advance.finished[turn_id]
            if not submission.unsampled:
                self._failures = 0
                submission.done.set_result(None)

    def _pending(self, policy: PolicyFiles | None = None) -> list[_Submission]:
        return [each for each in self._submissions if not each.done.done() and policy in (None, each.policy)]

    async def _start(self) -> None:
        await self._worker.start()
        self.info = await self._worker.call("describe", returns=EngineInfo)

    async def _load(self, policy: PolicyFiles) -> None:
        await self._worker.hold(policy)
        self.info = await self._worker.call("describe", returns=EngineInfo)

    async def _drop(self, turn_ids: set[int]) -> None:
        if turn_ids:
            await self._worker.call("drop", sorted(turn_ids))
            self._in_batch = self._in_batch - turn_ids


def engine_worker(engine: str, settings: EngineSettings) -> PolicyWorker:
    """Return the process behind an `EngineClient`, not yet started."""
    if engine in ENGINES:
        return PolicyWorker("engine", "commonweight.rollout.auto_engine:AutoEngine", settings, engine)
    return PolicyWorker("engine", engine, settings)

"""A judge on this machine. Its model lives in a worker, and takes whatever is waiting as one batch."""

import asyncio
from collections import deque
from typing import Any, Self

from commonweight.environments.grading.judges.judge import Judge, question
from commonweight.environments.grading.reward import Attempt
from commonweight.environments.rows import Message
from commonweight.environments.source_config import JudgeConfig
from commonweight.errors import CommonweightError, RewardError
from commonweight.runtime.tasks import Change
from commonweight.runtime.workers import Worker

_SERVICE = "commonweight.environments.grading.judges.models:JudgeService"


class LocalJudge(Judge):
    def __init__(self, config: JudgeConfig) -> None:
        super().__init__(config)
        self._worker = Worker("judge", _SERVICE, config)
        self._waiting: deque[tuple[list[Message], asyncio.Future[float | str]]] = deque()
        self._arrival = Change()

    async def __aenter__(self) -> Self:
        await self._worker.start()
        # In a task of its own: a caller that is cancelled within a call would take the loaded model with it.
        self._serving = asyncio.create_task(self._serve())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._serving.cancel()
        await asyncio.wait([self._serving])
        await self._worker.stop()

    async def _judge(self, attempt: Attempt) -> float:
        verdict: asyncio.Future[float | str] = asyncio.Future()
        self._waiting.append(
            (question(self._config, attempt) if self._config.rubric else attempt.conversation, verdict)
        )
        self._arrival.notify()
        try:
            either: list[asyncio.Future[Any]] = [verdict, self._serving]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            outcome = verdict.result() if verdict.done() else "It was shut down."
        finally:
            verdict.cancel()
        if isinstance(outcome, str):
            raise RewardError(outcome)
        return outcome

    async def _serve(self) -> None:
        while True:
            while not self._waiting:
                await self._arrival.wait()
            taken = [self._waiting.popleft() for _ in range(min(len(self._waiting), self._config.concurrency))]
            if batch := [(messages, verdict) for messages, verdict in taken if not verdict.done()]:
                outcomes = await self._judge_batch([messages for messages, _ in batch])
                for (_, verdict), outcome in zip(batch, outcomes, strict=True):
                    if not verdict.done():
                        verdict.set_result(outcome)

    async def _judge_batch(self, batch: list[list[Message]]) -> list[float | str]:
        """For each a reward, or why there is none."""
        try:
            await self._worker.start()
            async with asyncio.timeout(self._config.timeout_s):
                return await self._worker.call("judge", batch, returns=list[float | str])
        except TimeoutError:
            cause = f"It took over {self._config.timeout_s:g} s; raise its `timeout_s`, or lower its `max_tokens`."
        except CommonweightError as error:
            cause = str(error)
        return [cause] * len(batch)

"""Several workers of one kind, each killed if a call passes its time limit."""

import asyncio
from contextlib import suppress
from typing import Self

from commonweight.errors import CommonweightError, RewardError
from commonweight.runtime.workers import Worker

_SERVICES = "commonweight.environments.grading.services"
_PATIENCE_S = 0.25  # a worker takes seconds to start, so a short queue is no reason for another


class Pool:
    """One worker starts at once, so that a reward that can't be loaded fails early. The others start when needed."""

    def __init__(self, service: str, size: int, time_limit_s: float, *arguments: object) -> None:
        self.time_limit_s = time_limit_s
        self._workers = [Worker("reward", f"{_SERVICES}:{service}", time_limit_s, *arguments) for _ in range(size)]
        self._unused: list[Worker] = []
        self._idle: asyncio.LifoQueue[Worker] = asyncio.LifoQueue()
        self._open = False

    async def __aenter__(self) -> Self:
        first, *self._unused = self._workers
        await first.start()
        self._idle = asyncio.LifoQueue()
        self._idle.put_nowait(first)
        self._open = True
        return self

    async def __aexit__(self, *_: object) -> None:
        self._open = False
        for worker in self._workers:
            await worker.stop()

    async def score(self, place: str, *arguments: object) -> float | None:
        """None if time ran out. Neither the queue nor a new worker's start counts against the limit."""
        worker = await self._take()
        try:
            if self._open:
                await worker.start()
            if not self._open:
                await worker.stop()
                raise RewardError("The reward was shut down before it gave a score.")
            async with asyncio.timeout(self.time_limit_s):
                return await worker.call("score", *arguments, returns=float)
        except TimeoutError:
            return None
        except CommonweightError as error:
            raise RewardError(f"{place}: {error}") from None
        finally:
            self._idle.put_nowait(worker)

    async def _take(self) -> Worker:
        if self._unused:
            with suppress(TimeoutError):
                async with asyncio.timeout(_PATIENCE_S):
                    return await self._idle.get()
        return self._unused.pop() if self._unused else await self._idle.get()

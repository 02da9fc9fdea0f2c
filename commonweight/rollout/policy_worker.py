"""A worker that holds one policy at a time: an engine or a verifier. Importing this does not import torch."""

import asyncio

from commonweight.rollout.interface import PolicyFiles
from commonweight.runtime.workers import T, Worker, despite_crashes


class PolicyWorker(Worker):
    def __init__(self, name: str, target: str, *arguments: object) -> None:
        super().__init__(name, target, *arguments)
        self._loaded: PolicyFiles | None = None
        self._no_swap = asyncio.Lock()

    async def hold(self, policy: PolicyFiles) -> None:
        """Start the process if it has ended, and load `policy` unless it is loaded."""
        await self.start()
        if policy != self._loaded:
            self._loaded = None
            await self.call("load", policy)
            self._loaded = policy

    async def call_on(self, policy: PolicyFiles, method: str, *arguments: object, returns: type[T]) -> T:
        """Call a method with `policy` loaded, in a new process if this one dies."""

        async def attempt() -> T:
            await self.hold(policy)
            return await self.call(method, *arguments, returns=returns)

        async with self._no_swap:
            return await despite_crashes(attempt)

    async def forget_policy(self) -> None:
        """The next call reads its shards again."""
        async with self._no_swap:
            self._loaded = None

    async def stop(self) -> None:
        self._loaded = None
        await super().stop()

"""A worker that holds one policy at a time: an engine or a verifier. Importing this does not import torch."""

from commonweight.rollout.interface import PolicyFiles
from commonweight.runtime.workers import Worker


class PolicyWorker(Worker):
    _loaded: PolicyFiles | None = None

    async def use(self, policy: PolicyFiles) -> None:
        """Have `policy` loaded, in a new process if the last one died."""
        await self.start()
        if policy != self._loaded:
            self._loaded = None
            await self.call("load", policy)
            self._loaded = policy

    async def stop(self) -> None:
        self._loaded = None
        await super().stop()

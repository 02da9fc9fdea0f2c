"""Processes that use PyTorch: one that holds a policy, and a probe for GPUs. Importing this does not import torch."""

import asyncio

from msgspec import Struct

from commonweight.model.config import PolicyFiles
from commonweight.runtime.workers import T, Worker, despite_crashes


class PolicyWorker(Worker):
    """The process of an engine or a verifier, which has one policy loaded at a time."""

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
        """Make the next call load its policy from disk again."""
        async with self._no_swap:
            self._loaded = None

    async def stop(self) -> None:
        self._loaded = None
        await super().stop()


class Gpu(Struct, frozen=True):
    device: str
    name: str
    memory_bytes: int


async def find_gpus() -> list[Gpu]:
    """Return this machine's CUDA GPUs. PyTorch is asked in a process of its own, so this one never imports it."""
    async with Worker("hardware probe", f"{__name__}:_Probe") as probe:
        return await probe.call("gpus", returns=list[Gpu])


class _Probe:
    def __init__(self) -> None:
        import torch

        self._cuda = torch.cuda

    def gpus(self) -> list[Gpu]:
        found = map(self._cuda.get_device_properties, range(self._cuda.device_count()))
        return [Gpu(f"cuda:{number}", each.name, each.total_memory) for number, each in enumerate(found)]

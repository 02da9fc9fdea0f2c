"""What this machine can compute on. PyTorch is asked in a process of its own, so importing this does not import it."""

from msgspec import Struct

from commonweight.runtime.workers import Worker


class Gpu(Struct, frozen=True):
    device: str
    name: str
    memory_bytes: int


async def find_gpus() -> list[Gpu]:
    async with Worker("hardware probe", f"{__name__}:_Probe") as probe:
        return await probe.call("gpus", returns=list[Gpu])


class _Probe:
    def __init__(self) -> None:
        import torch

        self._cuda = torch.cuda

    def gpus(self) -> list[Gpu]:
        found = map(self._cuda.get_device_properties, range(self._cuda.device_count()))
        return [Gpu(f"cuda:{number}", each.name, each.total_memory) for number, each in enumerate(found)]

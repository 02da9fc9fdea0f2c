"""Checks that this machine can be a node. The report is safe to paste: no path, address, name, key or invite."""

import asyncio
import os
import platform
import shutil
from importlib import metadata
from pathlib import Path

import psutil
from msgspec import Struct

from commonweight.errors import CommonweightError
from commonweight.model.worker import find_gpus
from commonweight.node.client import CoordinatorClient
from commonweight.protocol.ids import Identity
from commonweight.protocol.invite import Invite
from commonweight.rollout.client import EngineClient
from commonweight.rollout.interface import EngineSettings
from commonweight.runtime.tasks import run_together
from commonweight.runtime.terminal import human_bytes
from commonweight.swarm.host import Swarm

_LEAST_DISK_BYTES = 10**9
_PATIENCE_S = 15.0


class Diagnosis(Struct, frozen=True):
    """One line of the report."""

    check: str
    ok: bool
    found: str


async def examine(home: Path, device: str, invite: Invite | None) -> list[Diagnosis]:
    """Check the system, devices, engine, disk and network. No error is quoted, as it may name a path or an address."""
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("commonweight", "torch", "transformers"))
    system = f"{platform.system()} on {platform.machine()}, Python {platform.python_version()}, {versions}"
    devices, engine = await run_together(_devices(), _engine(device))
    return [Diagnosis("system", True, system), devices, engine, _disk(home), await _network(invite)]


async def _devices() -> Diagnosis:
    try:
        gpus = [f"{gpu.device} is {gpu.name} with {human_bytes(gpu.memory_bytes)}" for gpu in await find_gpus()]
    except CommonweightError:
        return Diagnosis("devices", False, "PyTorch does not start; install it again, for your driver")
    machine = f"{os.cpu_count()} cores and {human_bytes(psutil.virtual_memory().total)} of memory"
    return Diagnosis("devices", True, "; ".join([machine, *(gpus or ["no CUDA GPU"])]))


async def _engine(device: str) -> Diagnosis:
    try:
        async with EngineClient("auto", EngineSettings("bfloat16", device)) as engine:
            info = engine.info
    except CommonweightError:
        return Diagnosis("engine", False, f"none starts on the device {device}; `commonweight node` says why")
    return Diagnosis("engine", True, f"{info.name} on {info.device}, as {info.reason.partition(' (')[0]}")


def _disk(home: Path) -> Diagnosis:
    nearest = next(folder for folder in (home.absolute(), *home.absolute().parents) if os.path.exists(folder))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        return Diagnosis("disk", False, "the home is not a folder that can be written to; choose another --home")
    free = shutil.disk_usage(nearest).free
    found = f"{human_bytes(free)} free for the home; a run needs about 4 bytes for each parameter"
    return Diagnosis("disk", free >= _LEAST_DISK_BYTES, found)


async def _network(invite: Invite | None) -> Diagnosis:
    identity, awaited = Identity.generate(), ["an entry peer of the invite to answer"]
    try:
        async with Swarm(identity, entry_peers=invite.addresses if invite else ()) as swarm:
            if invite is None:
                return Diagnosis("network", True, "the network process starts; give an invite to try its run")
            async with asyncio.timeout(_PATIENCE_S):
                terms = await CoordinatorClient(swarm, identity, invite).join(awaited.append)
    except TimeoutError:
        return Diagnosis("network", False, f"waited {_PATIENCE_S:.0f} s for {awaited[-1].partition('.')[0]}")
    except (CommonweightError, OSError):
        return Diagnosis("network", False, "the network process does not start; `commonweight node` says why")
    return Diagnosis("network", True, f"the run's coordinator answers, and asks for {terms.message.precision} or finer")

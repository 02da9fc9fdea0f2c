"""Keeps a node within its volunteer's caps on memory, disk and bandwidth."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from commonweight.errors import CommonweightError, UsageError
from commonweight.protocol.limits import MAX_OFFER_TOKENS
from commonweight.protocol.messages import Manifest
from commonweight.rollout.interface import EngineInfo
from commonweight.runtime.terminal import human_bytes
from commonweight.weights.store import cost_of

DAEMON_BYTES = 300 * 10**6  # this process and p2pd, with blocks in flight
LEAST_MEMORY_BYTES = 10**9

_P2PD_BYTES = 150 * 10**6
_WORKING_BYTES = 200 * 10**6  # enough to generate a few turns at a time
_RESULT_BYTES_PER_TOKEN = 6
_DELIVERY_S = 10  # twice that while it serves blocks, which is still less than the silence allowed
_WATCH_S = 0.5
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResourceCaps:
    """What the volunteer lets the node use. None is no cap."""

    upload_bytes_per_s: float | None = None
    download_bytes_per_s: float | None = None
    disk_bytes: int | None = None
    memory_bytes: int | None = None
    engine_memory_bytes: int | None = None

    def __post_init__(self) -> None:
        if self.memory_bytes and self.memory_bytes < LEAST_MEMORY_BYTES:
            raise UsageError(f"A node needs {human_bytes(LEAST_MEMORY_BYTES)} to start at all; raise --max-memory.")

    @property
    def batch_tokens(self) -> int:
        """The most tokens to work on at once, so that their results can be uploaded in time."""
        if not self.upload_bytes_per_s:
            return MAX_OFFER_TOKENS
        return int(self.upload_bytes_per_s * _DELIVERY_S / _RESULT_BYTES_PER_TOKEN)

    @property
    def engine_bytes(self) -> int | None:
        """The engine's share of the memory cap, or its own cap if that is lower."""
        share = self.memory_bytes and self.memory_bytes - DAEMON_BYTES
        return min(filter(None, (share, self.engine_memory_bytes)), default=None)


class CostCheck:
    """Logs once what the run will cost, and refuses any policy that can't fit, before it is downloaded."""

    def __init__(self, caps: ResourceCaps, engine: EngineInfo) -> None:
        self._allowance = caps
        self._engine = engine
        self._idle_engine_bytes = max(_resident_bytes(psutil.Process().children()).values(), default=0)
        self._logged_bytes = 0

    def admit(self, manifest: Manifest) -> None:
        """Raise `CommonweightError` if the policy needs more than the caps allow, or than the machine has."""
        cost, caps, gpu_bytes = cost_of(manifest), self._allowance, self._engine.gpu_bytes
        weights = cost.download_bytes * self._engine.bytes_per_weight // 2  # published in bfloat16
        held = DAEMON_BYTES + self._idle_engine_bytes + weights + _WORKING_BYTES
        peak = held + cost.download_bytes  # while its shards are mapped too, which the system can page out
        if cost.download_bytes != self._logged_bytes:
            self._logged_bytes = cost.download_bytes
            log.info(
                "This run takes a download of %s%s and then %s for each step, %s of disk, and %s of memory or more%s",
                human_bytes(cost.download_bytes),
                _duration(cost.download_bytes, caps.download_bytes_per_s),
                f"about {human_bytes(cost.step_bytes)}" if cost.step_bytes else "a patch",
                human_bytes(cost.disk_bytes),
                human_bytes(peak),
                f", with {human_bytes(weights + _WORKING_BYTES)} or more on the GPU" if gpu_bytes else "",
            )
        for need, what, limit, limiter, mend in (
            (cost.disk_bytes, "disk", caps.disk_bytes, "--max-disk allows", "raise it"),
            (peak, "memory", caps.memory_bytes, "--max-memory allows", "raise it"),
            (weights + _WORKING_BYTES, "memory", caps.engine_memory_bytes, "--max-engine-memory allows", "raise it"),
            (weights + _WORKING_BYTES, "GPU memory", gpu_bytes, "the engine may use", "try --device cpu"),
            (0 if gpu_bytes else held, "memory", _machine_bytes(), "this machine has", "use a larger one"),
        ):
            if limit and need > limit:
                raise CommonweightError(
                    f"The run's model needs {human_bytes(need)} of {what}, and {limiter} {human_bytes(limit)}, "
                    f"so it was not downloaded; {mend}, or join a run with a smaller model."
                )


async def guard_memory(max_bytes: int) -> None:
    """Kill a child process whenever the node is over `max_bytes`, until cancelled. Its owner starts it again.

    This is the last resort: the engine keeps to its share by itself where the system lets it.
    """
    daemon = psutil.Process()
    while True:
        await asyncio.sleep(_WATCH_S)
        children = _resident_bytes(await asyncio.to_thread(daemon.children))
        if children and daemon.memory_info().rss + sum(children.values()) > max_bytes:
            with suppress(psutil.Error):
                flooded = [child for child, size in children.items() if child.name() == "p2pd" and size > _P2PD_BYTES]
                log.warning("The node has passed --max-memory, so it restarts its largest part.")
                (flooded[0] if flooded else max(children, key=children.__getitem__)).kill()


def _resident_bytes(processes: list[psutil.Process]) -> dict[psutil.Process, int]:
    sizes = {}
    for process in processes:
        with suppress(psutil.Error):
            sizes[process] = process.memory_info().rss
    return sizes


def _machine_bytes() -> int:
    """Return the machine's memory, or its container's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def _duration(count: int, bytes_per_s: float | None) -> str:
    if not bytes_per_s:
        return ""
    seconds = count / bytes_per_s
    return f" (about {seconds / 60:.0f} minutes at your cap)" if seconds >= 120 else ""

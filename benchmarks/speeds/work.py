"""What every contender is given, and how one is run: in a process of its own, so that its peak memory is its own."""

import multiprocessing
import os
import pkgutil
import resource
import sys
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, Self

from commonweight.runtime.terminal import expect_free_cores, set_up_process

GROUP_SIZE = 8
LEARNING_RATE = 1e-6
QUESTIONS = [  # about 50 tokens each in SmolLM2's chat template, and answered at length
    "Tell a story about a robot who is afraid of water, and about the friend who teaches it to swim.",
    "Explain how a refrigerator works to a child who has just asked why the back of it feels warm.",
    "Plan three days in Lisbon on a small budget, with one museum and one long walk on each day.",
    "Write a complaint to a landlord about a heater that has been broken since the start of November.",
]


class Setup(NamedTuple):
    model: str
    device: str
    threads: int


class Episode(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    advantage: float


class Timing(NamedTuple):
    """`flops` counts the products that the work calls for: each prompt once, and nothing computed twice."""

    seconds: float
    tokens: int
    flops: float = 0.0


def reward(completion: str, row: object = None) -> float:
    """Never the same for a whole group, so that both sides train on every group."""
    return zlib.crc32(completion.encode()) / 2**32


def timed(device: str, work: Callable[[], Any]) -> tuple[float, Any]:
    import torch

    wait = torch.cuda.synchronize if device.startswith("cuda") else lambda: None
    wait()
    started = time.perf_counter()
    result = work()
    wait()
    return time.perf_counter() - started, result


class Contender:
    """`name` is "module:Class" in this package."""

    def __init__(self, name: str, setup: Setup, *arguments: object) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._device = setup.device
        self._pool.submit(_build, name, setup, *arguments).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()

    def call(self, method: str, *arguments: object) -> Any:
        return self._pool.submit(_call, method, *arguments).result()

    def peak_bytes(self) -> int:
        return self._pool.submit(_peak_bytes, self._device).result()


_held: list[object] = []


def _build(name: str, setup: Setup, *arguments: object) -> None:
    os.dup2(2, 1)  # stdout is for the report
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    assert "torch" not in sys.modules, "it would not hear of the settings below"
    set_up_process()  # the peers get huge pages too
    if not name.startswith("ours:"):
        del os.environ["OMP_WAIT_POLICY"]  # they have the cores to themselves, so their threads may spin
    elif name == "ours:Engine":
        expect_free_cores()  # as under `commonweight node`
    _held.append(pkgutil.resolve_name(f"{__package__}.{name}")(setup, *arguments))


def _call(method: str, *arguments: object) -> object:
    return getattr(_held[0], method)(*arguments)


def _peak_bytes(device: str) -> int:
    import torch

    if device.startswith("cuda"):
        return torch.cuda.max_memory_allocated(device)
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

"""Honest nodes, on set-ups that round differently."""

import random
from typing import NamedTuple

import torch

from benchmarks.bench import Bench, Sample, flat
from benchmarks.engines import Engine
from benchmarks.prompts import VARIED
from commonweight.protocol.precision import Precision


class Setup(NamedTuple):
    """A batch is `leases` of `turns` each, generated together. The quick and the full run make `batches`."""

    precision: Precision
    leases: int
    turns: int
    max_tokens: int
    batches: tuple[int, int]
    threads: int = 1
    native: bool = False

    @property
    def name(self) -> str:
        shape = f"{self.leases}x{self.turns}x{self.max_tokens}"
        return f"honest-{self.precision}-{shape}-{self.threads}{'-native' * self.native}"

    def make(self, bench: Bench, rng: random.Random) -> list[Sample]:
        groups = [bench.group(rng, each, self.turns, self.max_tokens) for each in rng.sample(VARIED, self.leases)]
        threads = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        turns = Engine(bench.policy, self.precision, self.native).generate(flat(groups))
        torch.set_num_threads(threads)
        return bench.replayed(groups, turns)


SETUPS = [
    Setup("float16", 8, 8, 64, batches=(0, 8)),
    Setup("bfloat16", 8, 8, 64, batches=(0, 5)),
    Setup("float32", 8, 8, 64, batches=(0, 4)),
    Setup("float16", 16, 4, 32, batches=(1, 6)),
    Setup("bfloat16", 16, 4, 32, batches=(1, 5)),
    Setup("float32", 8, 4, 32, batches=(1, 4)),
    Setup("float16", 4, 8, 256, batches=(0, 1)),
    Setup("float16", 5, 6, 48, batches=(0, 2), threads=2),
    Setup("bfloat16", 5, 6, 48, batches=(0, 2), threads=2),
    Setup("float32", 3, 7, 96, batches=(0, 2), threads=2),
    Setup("float32", 1, 1, 64, batches=(1, 3)),
    Setup("float16", 1, 4, 48, batches=(1, 2), native=True),
    Setup("bfloat16", 1, 4, 48, batches=(0, 2), native=True),
]

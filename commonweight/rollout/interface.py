"""What a node asks of a rollout engine, and a verifier of a replay. Importing this does not import torch."""

from pathlib import Path
from typing import Protocol

from msgspec import Struct

from commonweight.protocol.precision import Precision


class PolicyFiles(Struct, frozen=True):
    """One version of the weights on this machine. `config` is the JSON text of a transformers model config."""

    config: str
    shards: list[Path]


class TurnRequest(Struct, frozen=True):
    prompt: list[int]
    seed: bytes
    temperature: float
    max_tokens: int
    stop: list[int]


class SampledTurn(Struct, frozen=True):
    """`tokens` end with their first stop id, or at the cap. `logprobs` are at temperature 1."""

    tokens: list[int]
    logprobs: list[float]


class EngineSettings(Struct, frozen=True):
    """`precision` is the lowest that the run admits; an engine may compute in a higher one.

    `max_memory_bytes` caps its process's memory, and apart from that its share of a GPU's.
    """

    precision: Precision
    device: str = "auto"
    threads: int | None = None
    max_memory_bytes: int | None = None


class EngineInfo(Struct, frozen=True):
    """`max_turns` and `max_tokens` (prompts and caps, summed over turns) size one call to `generate`.

    `gpu_bytes` is the memory that it may use on a device that has its own.
    """

    name: str
    device: str
    precision: Precision
    max_turns: int
    max_tokens: int
    gpu_bytes: int | None = None


class Engine(Protocol):
    """Constructed from `EngineSettings` in a worker process."""

    def describe(self) -> EngineInfo: ...

    def load(self, policy: PolicyFiles) -> None:
        """Swap the weights. Nothing computed under the old ones survives."""

    def generate(self, requests: list[TurnRequest]) -> list[SampledTurn]:
        """One turn for each request, in order, by the sampling rule."""

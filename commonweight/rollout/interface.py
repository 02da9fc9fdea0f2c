"""What a node asks of a rollout engine, and a verifier of a replay. Importing this does not import torch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable

from msgspec import Struct

from commonweight.errors import CommonweightError, ProtocolError
from commonweight.model.config import PolicyFiles, context_length, vocab_size
from commonweight.protocol.noise import SEED_BYTES
from commonweight.protocol.precision import Precision
from commonweight.runtime.terminal import Progress
from commonweight.runtime.workers import raise_if_interrupted

_PROGRESS_S = 0.25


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


class Advance(Struct, frozen=True):
    """The turns that have ended, by ticket, and how many tokens were sampled meanwhile, for those and for the rest."""

    finished: dict[int, SampledTurn]
    tokens: int


class EngineSettings(Struct, frozen=True):
    """`precision` is the lowest that the run admits; an engine may compute in a higher one.

    `max_memory_bytes` caps its process's memory, and apart from that its share of a GPU's.
    `tensor_parallel` is the number of GPUs to divide the model between.
    """

    precision: Precision
    device: str = "auto"
    threads: int | None = None
    max_memory_bytes: int | None = None
    tensor_parallel: int = 1


class EngineInfo(Struct, frozen=True):
    """`max_turns` and `max_tokens` (prompts and caps, summed over turns) are its room for turns under way.

    `gpu_bytes` is the memory that it may use on a device that has its own. `reason` says why it was chosen.
    """

    name: str
    device: str
    precision: Precision
    max_turns: int
    max_tokens: int
    gpu_bytes: int | None = None
    reason: str = ""


class Engine(ABC):
    """Samples turns by the sampling rule, in a batch that they join and leave as it runs.

    It is constructed from `EngineSettings` in a worker process. A ticket is the caller's own number for a turn.
    """

    @abstractmethod
    def describe(self) -> EngineInfo: ...

    @abstractmethod
    def load(self, policy: PolicyFiles) -> None:
        """Swap the weights. No turn under way and no cached prefix survives, so no turn mixes two policies."""

    @abstractmethod
    def start(self, requests: dict[int, TurnRequest]) -> None:
        """Add turns under new tickets: all of them, or none if `check_requests` refuses one."""

    @abstractmethod
    def drop(self, tickets: list[int]) -> None:
        """Give up turns, and leave the rest undisturbed. A ticket that is not under way is ignored."""

    @abstractmethod
    def advance(self, seconds: float) -> Advance:
        """Take at least one step, and go on until `seconds` have passed or no turn is under way."""

    def generate(self, requests: list[TurnRequest]) -> list[SampledTurn]:
        """One turn for each request, in order, from an engine that has no other turns under way."""
        tickets = list(range(len(requests)))
        turns: dict[int, SampledTurn] = {}
        progress = Progress("Generating", sum(request.max_tokens for request in requests))
        self.start(dict(enumerate(requests)))
        try:
            while len(turns) < len(requests):
                raise_if_interrupted()
                advance = self.advance(_PROGRESS_S)
                turns |= advance.finished
                unused = sum(requests[i].max_tokens - len(turn.tokens) for i, turn in advance.finished.items())
                progress.advance(advance.tokens + unused)
        except BaseException:
            self.drop(tickets)
            raise
        return [turns[ticket] for ticket in tickets]


def check_requests(requests: Iterable[TurnRequest], config: str) -> None:
    """Raises unless the model can sample every turn. `config` is the loaded policy's, or empty if there is none."""
    if not config:
        raise CommonweightError("No policy is loaded.")
    vocabulary, context = vocab_size(config), context_length(config)
    for request in requests:
        if not request.prompt or min(request.prompt) < 0 or max(request.prompt) >= vocabulary:
            raise ProtocolError(f"A prompt must be one or more token ids below {vocabulary}.")
        if not 0 < request.temperature < math.inf or request.max_tokens < 1:
            raise ProtocolError("A turn's temperature and token cap must be positive.")
        if len(request.seed) != SEED_BYTES:
            raise ProtocolError(f"A seed must take {SEED_BYTES} bytes.")
        if context and len(request.prompt) + request.max_tokens > context:
            raise ProtocolError(f"A prompt and its token cap exceed the model's context of {context}.")


def not_finite_error(precision: Precision) -> CommonweightError:
    cause = "it overflows in float16, or " if precision == "float16" else ""
    return CommonweightError(f"The model's logits are not finite: {cause}its weights are broken.")

"""The engine for any causal model built into transformers, on CUDA, MPS or a CPU.

It calls only a model's forward pass, so no `generation_config` can reach the sampling rule, and no cache outlives a
call to `generate`, so no turn mixes two policies.
"""

import logging
import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from commonweight.errors import CommonweightError, ProtocolError
from commonweight.rollout import architecture
from commonweight.rollout.decoding import Method, Sequences, choose_method
from commonweight.rollout.devices import MemoryCap, compute_precision, dtype_of, is_out_of_memory, pick_device
from commonweight.rollout.interface import EngineInfo, EngineSettings, PolicyFiles, SampledTurn, TurnRequest
from commonweight.rollout.models import PolicyModel
from commonweight.rollout.sampling import gumbel_noise, sample
from commonweight.runtime.terminal import Progress
from commonweight.runtime.workers import raise_if_interrupted

log = logging.getLogger(__name__)

_MIN_TURNS = 64
_MAX_TURNS = 512
_GPU_BYTES_PER_TURN = 2**27
_TOKENS_PER_TURN = 2048


@dataclass
class _Turn:
    request: TurnRequest
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        stopped = bool(self.tokens) and self.tokens[-1] in self.request.stop
        return stopped or len(self.tokens) >= self.request.max_tokens

    @property
    def context(self) -> list[int]:
        return self.request.prompt + self.tokens


class TransformersEngine:
    def __init__(self, settings: EngineSettings) -> None:
        if settings.threads:
            torch.set_num_threads(settings.threads)
        self._device = pick_device(settings.device)
        self._precision = compute_precision(self._device, settings.precision)
        self._policy = PolicyModel(self._device, dtype_of(self._precision))
        self._memory = MemoryCap(self._device, settings.max_memory_bytes)
        self._max_turns = min(max((self._memory.gpu_bytes or 0) // _GPU_BYTES_PER_TURN, _MIN_TURNS), _MAX_TURNS)
        self._max_rows = self._max_turns
        self._config = ""
        self._method = Method.UNCACHED
        self._vocab_size = 0
        self._context_length: int | None = None

    def describe(self) -> EngineInfo:
        tokens = max(self._max_turns * _TOKENS_PER_TURN, self._context_length or 0)
        device, gpu_bytes = str(self._device), self._memory.gpu_bytes
        return EngineInfo("transformers", device, self._precision, self._max_turns, tokens, gpu_bytes)

    def load(self, policy: PolicyFiles) -> None:
        vocab_size = architecture.vocab_size(policy.config)
        self._policy.load(policy)
        self._vocab_size, self._context_length = vocab_size, architecture.context_length(policy.config)
        if policy.config != self._config:
            self._method = choose_method(self._policy.model)
            self._config = policy.config

    def generate(self, requests: list[TurnRequest]) -> list[SampledTurn]:
        for request in requests:
            self._check(request)
        turns = [_Turn(request) for request in requests]
        progress = Progress("Generating", sum(request.max_tokens for request in requests))
        self._max_rows = min(self._max_rows + self._max_rows // 8 + 1, self._max_turns)  # these turns may be shorter
        while waiting := [turn for turn in turns if not turn.finished]:
            batch = self._next_batch(waiting)
            try:
                with self._memory.applied():
                    self._finish(batch, progress)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if len(batch) == 1:
                    raise CommonweightError(
                        f"Not even one turn fits in the memory of {self._device}; free some, or raise --max-memory."
                    ) from None
                # Noise depends only on seed and position, so the turns go on from where they were.
                self._max_rows = len(batch) // 2
                log.info("Out of memory; going on with %d turns at a time.", self._max_rows)
        return [SampledTurn(turn.tokens, turn.logprobs) for turn in turns]

    def _check(self, request: TurnRequest) -> None:
        if not self._vocab_size:
            raise CommonweightError("No policy is loaded.")
        if not request.prompt or min(request.prompt) < 0 or max(request.prompt) >= self._vocab_size:
            raise ProtocolError(f"A prompt must be one or more token ids below {self._vocab_size}.")
        if not 0 < request.temperature < math.inf or request.max_tokens < 1:
            raise ProtocolError("A turn's temperature and token cap must be positive.")
        if self._context_length and len(request.prompt) + request.max_tokens > self._context_length:
            raise ProtocolError(f"A prompt and its token cap exceed the model's context of {self._context_length}.")

    def _next_batch(self, waiting: list[_Turn]) -> list[_Turn]:
        """The shortest turns, equal prompts together, as far as padding leaves them within the model's context."""
        batch: list[_Turn] = []
        shortest = min(len(turn.context) for turn in waiting)
        most_to_go = 0
        for turn in sorted(waiting, key=lambda turn: (len(turn.context), turn.context))[: self._max_rows]:
            width = len(turn.context)
            most_to_go = max(most_to_go, turn.request.max_tokens - len(turn.tokens))
            # One long prompt must not make every row pay for its length.
            widest = 2 * shortest + 128 if self._method is Method.PADDED else shortest
            if width > widest or width + most_to_go > (self._context_length or math.inf):
                break
            batch.append(turn)
        return batch

    @torch.inference_mode()
    def _finish(self, turns: list[_Turn], progress: Progress) -> None:
        row_of: dict[tuple[int, ...], int] = {}
        rows = [row_of.setdefault(tuple(turn.context), len(row_of)) for turn in turns]
        max_length = max(map(len, row_of)) + max(turn.request.max_tokens for turn in turns)
        sequences = Sequences(self._policy.model, self._method, [list(context) for context in row_of], max_length)
        logits_NV = sequences.next_logits()[rows]
        while True:
            raise_if_interrupted()
            self._append_tokens(turns, logits_NV)
            progress.advance(sum(t.request.max_tokens - len(t.tokens) + 1 if t.finished else 1 for t in turns))
            staying = _close_ranks([not turn.finished for turn in turns])
            if not staying:
                return
            turns = [turns[i] for i in staying]
            sequences.extend([rows[i] for i in staying], [turn.tokens[-1] for turn in turns])
            rows = list(range(len(turns)))
            logits_NV = sequences.next_logits()

    def _append_tokens(self, turns: list[_Turn], logits_NV: Tensor) -> None:
        if not torch.stack(logits_NV.aminmax()).isfinite().all():
            cause = "it overflows in float16, or " if self._precision == "float16" else ""
            raise CommonweightError(f"The model's logits are not finite: {cause}its weights are broken.")
        noise_NK = torch.cat([gumbel_noise(t.request.seed, len(t.tokens), 1, logits_NV.shape[-1]) for t in turns])
        tokens_N = sample(logits_NV, torch.tensor([turn.request.temperature for turn in turns]), noise_NK)
        logprobs_N = logits_NV.log_softmax(-1).gather(-1, tokens_N[:, None])[:, 0]
        for turn, token, logprob in zip(turns, tokens_N.tolist(), logprobs_N.tolist(), strict=True):
            turn.tokens.append(token)
            turn.logprobs.append(logprob)


def _close_ranks(stays: list[bool]) -> list[int]:
    """The rows that stay, with the last ones filling the gaps, so that the rest of the cache need not move."""
    count = sum(stays)
    fillers = (row for row in range(count, len(stays)) if stays[row])
    return [row if stays[row] else next(fillers) for row in range(count)]

"""Thresholds from how far a node's arithmetic moves this model's distributions on these prompts.

Turns are drawn token by token in the node's precision, giving q at each position, and scored in one float32 pass,
giving p. No noise has to be tried: over all noise, a token's mean margin is at most KL(q || p).

Axes: T tokens, V vocabulary.

Short turns drawn by the verifier itself, in the way that a node draws them. Axes: T tokens, V vocabulary.

Half-precision matrix products as tensor cores compute them: summed in float32, and rounded once.

On a CPU that is also several times faster than PyTorch's own half-precision kernels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from commonweight.errors import CommonweightError, UsageError
from commonweight.model.decoding import DecodeBatch, DecodeMethod, choose_decode_method
from commonweight.model.scoring import ScoredSequence, Scorer
from commonweight.protocol.precision import Precision
from commonweight.protocol.thresholds import Thresholds
from commonweight.rollout.interface import TurnRequest
from commonweight.rollout.sampling import gumbel_noise, sample
from commonweight.runtime.workers import raise_if_interrupted
from commonweight.verification.checks import FLOORS, Tolerances

# Multiples of the root mean square error of a log-probability, whose tail is far heavier than a normal one.
_MARGIN_SPREADS = 16
_GAP_SPREADS = 32
_MEAN_HEADROOM = 2

_MAX_TURNS = 16
_FLOAT32_TURNS = 4  # its errors lie far below the floors
_CPU_TOKENS = (128, 24)  # of a prompt, and drawn
_ACCELERATOR_TOKENS = (1024, 64)


_HALVES = (torch.float16, torch.bfloat16)
_PRODUCTS = {torch.nn.functional.linear, torch.addmm, torch.bmm, torch.matmul, Tensor.matmul}


@torch.no_grad()
def calibrate(
    exact: PreTrainedModel, rounded: PreTrainedModel, requests: list[TurnRequest], precision: Precision
) -> Thresholds:
    """`exact` and `rounded` hold one policy, in float32 and in `precision`. The worst prompt sets each threshold."""
    rooms = [FLOORS[precision].at(min((request.temperature for request in requests), default=1))]
    prompt_tokens, drawn_tokens = _CPU_TOKENS if exact.device.type == "cpu" else _ACCELERATOR_TOKENS
    requests = [
        replace(request, prompt=_shortened(request.prompt, prompt_tokens))
        for request in requests[: _FLOAT32_TURNS if precision == "float32" else _MAX_TURNS]
    ]
    with UpcastProducts():
        turns = draw(rounded, requests, drawn_tokens)
    scorer = Scorer(exact)
    for request, turn in zip(requests, turns, strict=True):
        raise_if_interrupted()
        [batch] = scorer.batches([ScoredSequence.of_turn(request.prompt, turn.tokens)], 0)
        exact_TV = torch.cat([chunk.logits_RV for chunk in scorer.logit_chunks(scorer.hidden_states(batch))]).cpu()
        if not exact_TV.isfinite().all():
            raise CommonweightError("The model's logits are not finite, even in float32: its weights are broken.")
        if not turn.logits_TV.isfinite().all():
            wider = "bfloat16" if precision == "float16" else "float32"
            raise UsageError(f'The model overflows in {precision}; set verification.precision to "{wider}".')
        rooms.append(_room(exact_TV.double(), turn.logits_TV.double(), request.temperature))
    return Tolerances(*map(max, zip(*rooms, strict=True))).thresholds()


def _room(exact_TV: Tensor, rounded_TV: Tensor, temperature: float) -> Tolerances:
    chances_TV = (rounded_TV / temperature).softmax(-1)
    errors_TV = (rounded_TV / temperature).log_softmax(-1) - (exact_TV / temperature).log_softmax(-1)
    gaps_TV = (rounded_TV.log_softmax(-1) - exact_TV.log_softmax(-1)).abs()

    def mean(values_TV: Tensor) -> float:
        return float((chances_TV * values_TV).sum(-1).mean())

    return Tolerances(
        margin=_MARGIN_SPREADS * mean(errors_TV.square()) ** 0.5,
        gap=_GAP_SPREADS * mean(gaps_TV.square()) ** 0.5,
        mean_margin=_MEAN_HEADROOM * mean(errors_TV),
        mean_gap=_MEAN_HEADROOM * mean(gaps_TV),
    )


def _shortened(prompt: list[int], length: int) -> list[int]:
    """The start stays, as attention leans on the first tokens."""
    return prompt if len(prompt) <= length else prompt[: length // 2] + prompt[-length // 2 :]


class Drawn(NamedTuple):
    """`logits_TV` are on the CPU. A turn ends early at logits that are not finite."""

    tokens: list[int]
    logits_TV: Tensor


@torch.inference_mode()
def draw(model: PreTrainedModel, requests: list[TurnRequest], max_tokens: int) -> list[Drawn]:
    method = choose_decode_method(model)
    batches = [requests] if requests and method is DecodeMethod.PADDED else [[request] for request in requests]
    return [turn for batch in batches for turn in _draw_together(model, method, batch, max_tokens)]


def _draw_together(
    model: PreTrainedModel, method: DecodeMethod, requests: list[TurnRequest], max_tokens: int
) -> list[Drawn]:
    prompts = [request.prompt for request in requests]
    sequences = DecodeBatch(model, method, prompts, max(map(len, prompts)) + max_tokens)
    tokens: list[list[int]] = [[] for _ in requests]
    logits: list[list[Tensor]] = [[] for _ in requests]
    running = list(range(len(requests)))
    for position in range(max_tokens):
        raise_if_interrupted()
        rows = []
        for row, (index, logits_1V) in enumerate(zip(running, sequences.next_logits().cpu().split(1), strict=True)):
            request = requests[index]
            noise_1K = gumbel_noise(request.seed, position, 1, logits_1V.shape[-1])
            token = int(sample(logits_1V, request.temperature, noise_1K))
            tokens[index].append(token)
            logits[index].append(logits_1V)
            if logits_1V.isfinite().all() and token not in request.stop and position + 1 < request.max_tokens:
                rows.append(row)
        if not (running := [running[row] for row in rows]):
            break
        sequences.extend(rows, [tokens[index][-1] for index in running])
    return [Drawn(turn, torch.cat(each)) for turn, each in zip(tokens, logits, strict=True)]


class UpcastProducts(TorchFunctionMode):
    """A context manager. It leaves float32, and devices other than the CPU, as they are."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _PRODUCTS and args and not kwargs and args[0].dtype in _HALVES and args[0].is_cpu:
            return func(*(each if each is None else each.float() for each in args)).to(args[0].dtype)
        return func(*args, **kwargs or {})

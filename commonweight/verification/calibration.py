"""What the verifier finds by sampling turns itself: the terms' thresholds, and the probes for nodes' self-tests.

Axes: T tokens, V vocabulary, K noise values.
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
from commonweight.model.loading import PolicyModel
from commonweight.model.scoring import ScoredSequence, Scorer
from commonweight.protocol.precision import Precision
from commonweight.protocol.thresholds import Thresholds
from commonweight.rollout.interface import SampledTurn, TurnRequest
from commonweight.rollout.sampling import gumbel_noise, sample
from commonweight.runtime.workers import raise_if_interrupted
from commonweight.verification.self_test import PROBE_TOKENS
from commonweight.verification.tolerances import FLOORS, GAP_SPREADS, MARGIN_SPREADS, MEAN_HEADROOM, Tolerances

_MAX_TURNS = 16
_FLOAT32_TURNS = 4  # its errors lie far below the floors
_CPU_TOKENS = (128, 24)  # of each prompt, and sampled after it
_ACCELERATOR_TOKENS = (1024, 64)

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_PRODUCTS = {torch.nn.functional.linear, torch.addmm, torch.bmm, torch.matmul, Tensor.matmul}


@torch.no_grad()
def calibrate(policy: PolicyModel, requests: list[TurnRequest], precision: Precision) -> Thresholds:
    """Return thresholds that allow for what rounding in `precision` does to this model, on the worst of these prompts.

    `exact` and `rounded` hold one policy, in float32 and in `precision`. Short turns are decoded from `rounded` as a
    node would, which gives a distribution q at each position, and are scored by `exact` in one teacher-forced pass,
    which gives p. No noise has to be tried: over all noise, a token's mean margin is at most KL(q || p).
    """
    tolerances = [FLOORS[precision].at(min((request.temperature for request in requests), default=1))]
    prompt_tokens, sampled_tokens = _CPU_TOKENS if policy.model.device.type == "cpu" else _ACCELERATOR_TOKENS
    requests = [
        replace(request, prompt=_truncate_middle(request.prompt, prompt_tokens))
        for request in requests[: _FLOAT32_TURNS if precision == "float32" else _MAX_TURNS]
    ]
    with policy.computing_in(precision) as rounded, UpcastProducts():
        turns = _sample_turns(rounded, requests, sampled_tokens)
    del rounded
    scorer = Scorer(policy.model)
    for request, turn in zip(requests, turns, strict=True):
        raise_if_interrupted()
        [batch] = scorer.batches([ScoredSequence.of_turn(request.prompt, turn.tokens)], 0)
        exact_TV = torch.cat([chunk.logits_RV for chunk in scorer.logit_chunks(scorer.hidden_states(batch))]).cpu()
        _check_finite(exact_TV)
        if not turn.logits_TV.isfinite().all():
            wider = "bfloat16" if precision == "float16" else "float32"
            raise UsageError(f'The model overflows in {precision}; set verification.precision to "{wider}".')
        tolerances.append(_tolerances_for(exact_TV.double(), turn.logits_TV.double(), request.temperature))
    return Tolerances(*map(max, zip(*tolerances, strict=True))).thresholds()


def probe(exact: PreTrainedModel, requests: list[TurnRequest]) -> list[SampledTurn]:
    """Sample the first tokens of each turn from a float32 model, as the reference for a node's self-test."""
    turns = []
    for tokens, logits_TV in _sample_turns(exact, requests, PROBE_TOKENS):
        _check_finite(logits_TV)
        turns.append(SampledTurn(tokens, logits_TV.log_softmax(-1)[range(len(tokens)), tokens].tolist()))
    return turns


class UpcastProducts(TorchFunctionMode):
    """A context in which a CPU computes half-precision products as tensor cores do: summed in float32, rounded once.

    That is also several times faster than PyTorch's own half-precision kernels. Float32 and other devices are
    unaffected.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _PRODUCTS and args and not kwargs and args[0].dtype in _HALF_DTYPES and args[0].is_cpu:
            return func(*(each if each is None else each.float() for each in args)).to(args[0].dtype)
        return func(*args, **kwargs or {})


def _tolerances_for(exact_TV: Tensor, rounded_TV: Tensor, temperature: float) -> Tolerances:
    """Return the tolerances that one turn's rounding calls for, with headroom. Means are taken under q."""
    probs_TV = (rounded_TV / temperature).softmax(-1)
    errors_TV = (rounded_TV / temperature).log_softmax(-1) - (exact_TV / temperature).log_softmax(-1)
    gaps_TV = (rounded_TV.log_softmax(-1) - exact_TV.log_softmax(-1)).abs()

    def mean(values_TV: Tensor) -> float:
        return float((probs_TV * values_TV).sum(-1).mean())

    return Tolerances(
        margin=MARGIN_SPREADS * mean(errors_TV.square()) ** 0.5,
        gap=GAP_SPREADS * mean(gaps_TV.square()) ** 0.5,
        mean_margin=MEAN_HEADROOM * mean(errors_TV),
        mean_gap=MEAN_HEADROOM * mean(gaps_TV),
        flip_rate=0.7 * mean(errors_TV.abs()),
        flip_margin=mean(errors_TV) / max(0.7 * mean(errors_TV.abs()), 1e-12),
    )


def _truncate_middle(prompt: list[int], length: int) -> list[int]:
    """Cut a prompt to `length` tokens. Its start stays, as attention leans on the first tokens."""
    return prompt if len(prompt) <= length else prompt[: length // 2] + prompt[-length // 2 :]


def _check_finite(exact_TV: Tensor) -> None:
    if not exact_TV.isfinite().all():
        raise CommonweightError("The model's logits are not finite, even in float32: its weights are broken.")


class _SampledLogits(NamedTuple):
    """A turn's tokens, and the logits that they were sampled from, on the CPU."""

    tokens: list[int]
    logits_TV: Tensor


@torch.inference_mode()
def _sample_turns(model: PreTrainedModel, requests: list[TurnRequest], max_tokens: int) -> list[_SampledLogits]:
    """Decode up to `max_tokens` of each turn by the sampling rule. A turn ends early at logits that are not finite."""
    method = choose_decode_method(model)
    batches = [requests] if requests and method is DecodeMethod.PADDED else [[request] for request in requests]
    return [turn for batch in batches for turn in _sample_batch(model, method, batch, max_tokens)]


def _sample_batch(
    model: PreTrainedModel, method: DecodeMethod, requests: list[TurnRequest], max_tokens: int
) -> list[_SampledLogits]:
    prompts = [request.prompt for request in requests]
    batch = DecodeBatch(model, method, prompts, max(map(len, prompts)) + max_tokens)
    tokens: list[list[int]] = [[] for _ in requests]
    logits: list[list[Tensor]] = [[] for _ in requests]
    running = list(range(len(requests)))
    for position in range(max_tokens):
        raise_if_interrupted()
        rows = []
        for row, (index, logits_1V) in enumerate(zip(running, batch.next_logits().cpu().split(1), strict=True)):
            request = requests[index]
            noise_1K = gumbel_noise(request.seed, position, 1, logits_1V.shape[-1])
            token = int(sample(logits_1V, request.temperature, noise_1K))
            tokens[index].append(token)
            logits[index].append(logits_1V)
            if logits_1V.isfinite().all() and token not in request.stop and position + 1 < request.max_tokens:
                rows.append(row)
        if not (running := [running[row] for row in rows]):
            break
        batch.extend(rows, [tokens[index][-1] for index in running])
    return [_SampledLogits(turn, torch.cat(each)) for turn, each in zip(tokens, logits, strict=True)]

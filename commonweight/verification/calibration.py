"""What the verifier finds by sampling turns itself: the terms' thresholds, and the probes for nodes' self-tests.

Axes: T tokens, V vocabulary, K noise values.
"""

from collections.abc import Callable
from itertools import chain, cycle, islice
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
from commonweight.verification.rounding import tolerances_for
from commonweight.verification.self_test import PROBE_TOKENS
from commonweight.verification.tolerances import FLOORS, Tolerances

_MAX_TURNS = 16
_FLOAT32_TURNS = 4  # its errors lie far below the floors

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_PRODUCTS = {torch.nn.functional.linear, torch.addmm, torch.bmm, torch.matmul, Tensor.matmul}


class _Effort(NamedTuple):
    """The most tokens that are read of each prompt, sampled after it, and read in the long context."""

    prompt_tokens: int
    sampled_tokens: int
    context_tokens: int


_CPU_EFFORT = _Effort(128, 24, 2048)
_ACCELERATOR_EFFORT = _Effort(1024, 256, 32_768)  # the long context is one pass, of about 9 GB for an 8B model


@torch.no_grad()
def calibrate(policy: PolicyModel, requests: list[TurnRequest], precision: Precision) -> Thresholds:
    """Return thresholds that allow for what rounding in `precision` does to this model on these requests.

    Short turns are decoded in `precision` as a node would, and scored in float32. Some of them are then scored both
    ways at the end of a context as long as the longest request's, where errors are larger.
    """
    floor = FLOORS[precision].at(min((request.temperature for request in requests), default=1))
    if not requests:
        return floor.thresholds()
    effort = _CPU_EFFORT if policy.model.device.type == "cpu" else _ACCELERATOR_EFFORT
    length = min(max(len(request.prompt) + request.max_tokens for request in requests), effort.context_tokens)
    requests = [
        replace(request, prompt=_truncate_middle(request.prompt, effort.prompt_tokens))
        for request in requests[: _FLOAT32_TURNS if precision == "float32" else _MAX_TURNS]
    ]
    with policy.computing_in(precision) as rounded, UpcastProducts():
        turns = _sample_turns(rounded, requests, effort.sampled_tokens)
        short = [
            ScoredSequence.of_turn(request.prompt, turn.tokens, request.temperature)
            for request, turn in zip(requests, turns, strict=True)
        ]
        long, lengths = _long_context(short, length)
        long_TV = _logits(Scorer(rounded), long)
    scorer = Scorer(policy.model)

    def compare(sequence: ScoredSequence, rounded_TV: Tensor, lengths: list[int]) -> list[Tolerances]:
        exact_TV = _logits(scorer, sequence)
        _check_finite(exact_TV)
        if not rounded_TV.isfinite().all():
            wider = "bfloat16" if precision == "float16" else "float32"
            raise UsageError(f'The model overflows in {precision}; set verification.precision to "{wider}".')
        pairs = zip(exact_TV.split(lengths), rounded_TV.to(exact_TV.device).split(lengths), strict=True)
        return [tolerances_for(*pair, sequence.temperature) for pair in pairs]

    early = [compare(each, turn.logits_TV, [len(turn.tokens)])[0] for each, turn in zip(short, turns, strict=True)]
    late = compare(long, long_TV, lengths)
    return Tolerances.loosest(floor, Tolerances.for_turns(early), Tolerances.for_turns(late)).thresholds()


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


def _long_context(turns: list[ScoredSequence], length: int) -> tuple[ScoredSequence, list[int]]:
    """Return a context of `length` tokens that ends in scored turns, and how many tokens each of them has scored.

    Those are the later half of `turns`, or as many as fit in half of it. The others are repeated before them: a model
    copies what it has seen with hardly a doubt, so repeated text is not scored.
    """
    last = turns[len(turns) // 2 :]
    while last[1:] and sum(len(turn.tokens) for turn in last) > length // 2:
        last = last[1:]
    filler = chain.from_iterable(turn.tokens for turn in turns[: -len(last)] or turns)
    tokens = list(islice(cycle(filler), max(length - sum(len(turn.tokens) for turn in last), 0)))
    scored: list[int] = []
    for turn in last:
        scored += [len(tokens) + index for index in turn.scored]
        tokens += turn.tokens
    return ScoredSequence(tokens, scored, last[0].temperature), [len(turn.scored) for turn in last]


def _logits(scorer: Scorer, sequence: ScoredSequence) -> Tensor:
    """Return the logits that predict the scored tokens, [T, V], from one teacher-forced pass."""
    raise_if_interrupted()
    [batch] = scorer.batches([sequence], 0)
    return torch.cat([chunk.logits_RV for chunk in scorer.logit_chunks(scorer.hidden_states(batch))])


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

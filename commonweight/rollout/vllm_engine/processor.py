"""The sampling rule as a logits processor, for both of vLLM's model runners. vLLM then takes the argmax.

Positions come from what the host knows already, and tokens stay on the device, so no step waits for it here.

Axes: N rows, V vocabulary, K noise values.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.sample.logits_processor import LogitsProcessor as FirstRunnersProcessor
from vllm.v1.sample.logits_processor.builtin import process_dict_updates
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor as SecondRunnersProcessor

from commonweight.model.devices import keep_arithmetic_exact
from commonweight.rollout.interface import TurnRequest
from commonweight.rollout.sampling import gumbel_noise_at, sample

_KEY = "commonweight"


class _Rule(NamedTuple):
    seed: bytes
    temperature: float


class _Draw(NamedTuple):
    row: int
    rule: _Rule
    position: int


def sampling_params(request: TurnRequest, vocab_size: int) -> SamplingParams:
    return SamplingParams(
        temperature=0,
        max_tokens=request.max_tokens,
        stop_token_ids=[token for token in request.stop if token < vocab_size],
        ignore_eos=True,
        detokenize=False,
        logprobs=0,
        output_kind=RequestOutputKind.DELTA,
        extra_args={_KEY: [request.seed.hex(), request.temperature]},
    )


class SeededSampling(FirstRunnersProcessor, SecondRunnersProcessor):  # type: ignore[misc]
    """The first runner tells it of rows that move, and shares each row's output. The second names rows by slot."""

    def __init__(self, _config: object, device_or_states: Any, _is_pin_memory: bool = False) -> None:
        keep_arithmetic_exact()  # with tensor parallelism, this is all of ours that runs in a rank's process
        self._states = device_or_states
        self._rows: dict[int, tuple[_Rule, list[int]]] = {}
        self._slots: dict[int, _Rule | None] = {}

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: object) -> None:
        def state(params: SamplingParams, _prompt: object, output: list[int]) -> tuple[_Rule, list[int]] | None:
            return (rule, output) if (rule := _rule_of(params)) else None

        process_dict_updates(self._rows, batch_update, state)

    def add_request(self, slot: int, params: SamplingParams) -> bool:
        self._slots[slot] = _rule_of(params)
        return self._slots[slot] is not None

    def apply(self, logits_NV: Tensor, context: Any = None) -> Tensor:
        if context is None:
            draws = [_Draw(row, rule, len(output)) for row, (rule, output) in self._rows.items()]
        else:
            lengths, prompt_lengths = context.seq_lens_upper_bound_np, self._states.prompt_len.np
            draws = [
                _Draw(row, rule, int(lengths[row]) - int(prompt_lengths[slot]))
                for row, slot in enumerate(context.idx_mapping_np.tolist())
                if (rule := self._slots.get(slot))
            ]
        # Below 0, a prompt is still being read, and vLLM throws the token away.
        if draws := [draw for draw in draws if draw.position >= 0]:
            _leave_only_winners(logits_NV, draws)
        return logits_NV


def _rule_of(params: SamplingParams) -> _Rule | None:
    """None for the requests with which vLLM warms itself up."""
    found = (params.extra_args or {}).get(_KEY)
    return _Rule(bytes.fromhex(found[0]), found[1]) if found else None


def _leave_only_winners(logits_NV: Tensor, draws: list[_Draw]) -> None:
    def send(values: Tensor) -> Tensor:
        return values.pin_memory().to(logits_NV.device, non_blocking=True) if logits_NV.is_cuda else values

    vocab_size = logits_NV.shape[-1]
    rows_N = send(torch.tensor([draw.row for draw in draws]))
    temperatures_N = send(torch.tensor([draw.rule.temperature for draw in draws], dtype=torch.float32))
    noise_NK = send(gumbel_noise_at([(draw.rule.seed, draw.position) for draw in draws], vocab_size))
    tokens_N = sample(logits_NV[rows_N], temperatures_N, noise_NK).clamp_(max=vocab_size - 1)
    logits_NV.index_fill_(0, rows_N, -torch.inf).index_put_((rows_N, tokens_N), logits_NV.new_zeros(()))

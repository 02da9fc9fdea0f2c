"""Prefill and token-by-token decode on transformers' own KV cache, for any causal architecture.

Axes: N rows, H heads, T tokens, D head size, V vocabulary.
"""

import inspect
import logging
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from commonweight.model.devices import is_out_of_memory

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")  # by version of transformers and by architecture
_PADDABLE_LAYERS = {"full_attention", "sliding_attention"}


log = logging.getLogger(__name__)


class DecodeMethod(Enum):
    """How a batch is decoded, fastest first."""

    PADDED = auto()  # a KV cache, and prompts of any lengths, padded on the left
    UNPADDED = auto()  # a KV cache, and prompts of one length, as padding would leak into a recurrent state
    UNCACHED = auto()  # prompts of one length, and a full forward pass for each token


class DecodeBatch:
    """Gives next-token logits for a batch of growing sequences.

    It starts with a row for each prompt. `max_length` is the longest that a row can get, padding included.
    """

    def __init__(self, model: PreTrainedModel, method: DecodeMethod, prompts: list[list[int]], max_length: int) -> None:
        self._model = model
        self._method = method
        width = max(map(len, prompts))
        self._input_NT = torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=model.device)
        self._padding_N = torch.tensor([width - len(p) for p in prompts], device=model.device)
        self._length = width

        accepted = inspect.signature(model.forward).parameters
        self._options: dict[str, Any] = {"use_cache": method is not DecodeMethod.UNCACHED, "return_dict": True}
        if "logits_to_keep" in accepted:
            self._options["logits_to_keep"] = 1
        self._cache = None
        if method is not DecodeMethod.UNCACHED:
            self._cache = _new_cache(model.config, max_length)
            self._options[next(name for name in _CACHE_ARGUMENTS if name in accepted)] = self._cache

    def next_logits(self) -> Tensor:
        """Return float32 logits, [N, V]. Call it once to prefill, and then once after each `extend`."""
        inputs = {"input_ids": self._input_NT}
        if self._method is DecodeMethod.PADDED:
            positions_NT = torch.arange(self._length, device=self._model.device) - self._padding_N[:, None]
            inputs["attention_mask"] = (positions_NT >= 0).long()
            inputs["position_ids"] = positions_NT[:, -self._input_NT.shape[1] :].clamp(min=0)
        logits_NTV: Tensor = self._model(**inputs, **self._options).logits
        return logits_NTV[:, -1].float()

    def extend(self, rows: list[int], tokens: list[int]) -> None:
        """Make row i the old row `rows[i]` followed by `tokens[i]`, so that rows can fork, move and leave."""
        if rows != list(range(len(self._padding_N))):
            self._padding_N, self._input_NT = self._padding_N[rows], self._input_NT[rows]
            if self._cache is not None:
                self._cache.reorder_cache(torch.LongTensor(rows))
        tokens_N1 = torch.tensor(tokens, device=self._model.device)[:, None]
        self._input_NT = torch.cat([self._input_NT, tokens_N1], dim=1) if self._cache is None else tokens_N1
        self._length += 1


def choose_decode_method(model: PreTrainedModel) -> DecodeMethod:
    """Return the fastest method that the model gets right.

    Each is tried on a few tokens, because an architecture that mishandles one often raises no error.
    """
    layers = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or []
    paddable = "position_ids" in inspect.signature(model.forward).parameters and set(layers) <= _PADDABLE_LAYERS
    if paddable and _matches_uncached(model, DecodeMethod.PADDED, [[5, 6, 7, 3, 4, 5, 6], [7, 4]]):
        return DecodeMethod.PADDED
    if _matches_uncached(model, DecodeMethod.UNPADDED, [[5, 6, 7], [7, 4, 3]]):
        return DecodeMethod.UNPADDED
    log.warning("The cache of a %s model can't be used here, so generation will be slow.", model.config.model_type)
    return DecodeMethod.UNCACHED


@torch.inference_mode()
def _matches_uncached(model: PreTrainedModel, method: DecodeMethod, prompts: list[list[int]]) -> bool:
    try:
        sequences = DecodeBatch(model, method, prompts, max_length=16)
        logits_NV = sequences.next_logits()
        for rows, tokens in (([0, 1, 1], [3, 4, 5]), ([0, 2], [6, 7])):
            sequences.extend(rows, tokens)
            logits_NV = sequences.next_logits()
            prompts = [[*prompts[row], token] for row, token in zip(rows, tokens, strict=True)]
    except Exception as error:  # there is no one way to say that a cache or a mask is not supported
        if is_out_of_memory(error):
            raise
        return False
    uncached_NV = torch.cat([DecodeBatch(model, DecodeMethod.UNCACHED, [p], len(p)).next_logits() for p in prompts])
    error_N = (logits_NV.log_softmax(-1) - uncached_NV.log_softmax(-1)).abs().mean(-1)
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.1  # with room for split arithmetic
    # Logits that overflow are not the method's fault, and are reported when a turn meets them.
    return not uncached_NV.isfinite().all() or bool((error_N <= tolerance * uncached_NV.std(-1) + 1e-6).all())


def _new_cache(config: PreTrainedConfig, max_length: int) -> DynamicCache:
    """Return a KV cache whose full-attention layers write in place. Sliding and recurrent layers are small anyway."""
    cache = DynamicCache(config=config)
    cache.layers = [_InPlaceLayer(max_length) if type(layer) is DynamicLayer else layer for layer in cache.layers]
    return cache


class _InPlaceLayer(DynamicLayer):
    """One layer's KV cache, which is copied neither for each token nor when a row leaves the batch.

    `keys` and `values` are views of buffers that double as they fill, since most turns end long before their cap.
    """

    def __init__(self, max_length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._max_length = max_length
        self._buffers_NHTD: list[Tensor] = []
        self._length = 0

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
            self._buffers_NHTD = [key_states[..., :0, :], value_states[..., :0, :]]
        start, end = self._length, self._length + key_states.shape[-2]
        if end > self._buffers_NHTD[0].shape[-2]:
            spare = max(end, min(2 * end, self._max_length)) - start
            self._buffers_NHTD = [
                torch.nn.functional.pad(b[..., :start, :], (0, 0, 0, spare)) for b in self._buffers_NHTD
            ]
        for buffer_NHTD, states_NHTD in zip(self._buffers_NHTD, (key_states, value_states), strict=True):
            buffer_NHTD[..., start:end, :] = states_NHTD
        self._length = end
        return self._update_views()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Make row i what row `beam_idx[i]` was. Unless the batch grows, only the rows that move are copied."""
        if not self.is_initialized:
            return
        count = len(beam_idx)
        if count > len(self._buffers_NHTD[0]):
            self._buffers_NHTD = [buffer_NHTD[beam_idx] for buffer_NHTD in self._buffers_NHTD]
        else:
            moved = (beam_idx != torch.arange(count, device=beam_idx.device)).nonzero()[:, 0]
            for buffer_NHTD in self._buffers_NHTD:
                buffer_NHTD[moved] = buffer_NHTD[beam_idx[moved]]
            self._buffers_NHTD = [buffer_NHTD[:count] for buffer_NHTD in self._buffers_NHTD]
        self._update_views()

    def _update_views(self) -> tuple[Tensor, Tensor]:
        keys_NHTD, values_NHTD = (buffer_NHTD[..., : self._length, :] for buffer_NHTD in self._buffers_NHTD)
        self.keys, self.values = keys_NHTD, values_NHTD
        return keys_NHTD, values_NHTD

"""A key-value cache that is not copied for each token, nor when a turn leaves the batch.

Axes: N rows, H heads, T tokens, D values of a head.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer


def new_cache(config: PreTrainedConfig, max_length: int) -> DynamicCache:
    """Layers of full attention write in place. Sliding and recurrent ones are small, and stay as they are."""
    cache = DynamicCache(config=config)
    cache.layers = [_InPlaceLayer(max_length) if type(layer) is DynamicLayer else layer for layer in cache.layers]
    return cache


class _InPlaceLayer(DynamicLayer):
    """`keys` and `values` are views of buffers that double as they fill, since most turns end long before their cap."""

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
            room = max(end, min(2 * end, self._max_length)) - start
            self._buffers_NHTD = [
                torch.nn.functional.pad(b[..., :start, :], (0, 0, 0, room)) for b in self._buffers_NHTD
            ]
        for buffer_NHTD, states_NHTD in zip(self._buffers_NHTD, (key_states, value_states), strict=True):
            buffer_NHTD[..., start:end, :] = states_NHTD
        self._length = end
        return self._expose()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Row i becomes what row `beam_idx[i]` was. When the batch shrinks, only the rows that move are copied."""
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
        self._expose()

    def _expose(self) -> tuple[Tensor, Tensor]:
        keys_NHTD, values_NHTD = (buffer_NHTD[..., : self._length, :] for buffer_NHTD in self._buffers_NHTD)
        self.keys, self.values = keys_NHTD, values_NHTD
        return keys_NHTD, values_NHTD

"""An engine's cache of the keys and values of recent prefixes, so that it prefills each token once."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from commonweight.model.attention import shared_length

_MAX_ENTRIES = 512  # each prompt is compared with all of them


class _Entry(NamedTuple):
    tokens_T: NDArray[np.int64]
    cache: Tensor


class PrefixCache:
    """An LRU cache from tokens to their KV cache, whose last axis but one counts tokens.

    The newest entry always stays, even if it alone exceeds `max_bytes`.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: list[_Entry] = []

    def restore(self, tokens: list[int], cache: Tensor) -> int:
        """Copy the keys and values of the longest cached prefix of `tokens` into `cache`, and return its length."""
        tokens_T = np.array(tokens, dtype=np.int64)
        lengths = [shared_length(tokens_T, entry.tokens_T) for entry in self._entries]
        if not (cached := max(lengths, default=0)):
            return 0
        self._entries.append(entry := self._entries.pop(lengths.index(cached)))
        cache[..., :cached, :] = entry.cache[..., :cached, :]
        return cached

    def store(self, tokens: list[int], cache: Tensor) -> None:
        """Keep a copy of the keys and values of `tokens`, which are at the start of `cache`."""
        prefix = cache[..., : len(tokens), :]
        total_bytes = sum(entry.cache.nbytes for entry in self._entries)
        while self._entries and (total_bytes + prefix.nbytes > self._max_bytes or len(self._entries) >= _MAX_ENTRIES):
            total_bytes -= self._entries.pop(0).cache.nbytes
        self._entries.append(_Entry(np.array(tokens, dtype=np.int64), prefix.clone()))

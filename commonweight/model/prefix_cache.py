"""Keys and values of tokens that were read lately, for the rest of a group and for an episode's next turn."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

_MAX_ENTRIES = 512  # each prompt is compared with all of them


class _Entry(NamedTuple):
    tokens_T: NDArray[np.int64]
    cache: Tensor


class PrefixCache:
    """A cache's last axis but one counts tokens. The least recently used go first, and the latest always stays."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: list[_Entry] = []

    def recall(self, tokens: list[int], cache: Tensor) -> int:
        """Copy what is known of the start of `tokens` into `cache`, and return how many tokens that covers."""
        tokens_T = np.array(tokens, dtype=np.int64)
        lengths = [_shared_length(tokens_T, entry.tokens_T) for entry in self._entries]
        if not (known := max(lengths, default=0)):
            return 0
        self._entries.append(entry := self._entries.pop(lengths.index(known)))
        cache[..., :known, :] = entry.cache[..., :known, :]
        return known

    def keep(self, tokens: list[int], cache: Tensor) -> None:
        kept = cache[..., : len(tokens), :]
        held = sum(entry.cache.nbytes for entry in self._entries)
        while self._entries and (held + kept.nbytes > self._max_bytes or len(self._entries) >= _MAX_ENTRIES):
            held -= self._entries.pop(0).cache.nbytes
        self._entries.append(_Entry(np.array(tokens, dtype=np.int64), kept.clone()))


def _shared_length(first_T: NDArray[np.int64], second_T: NDArray[np.int64]) -> int:
    length = min(len(first_T), len(second_T))
    differences = np.flatnonzero(first_T[:length] != second_T[:length])
    return int(differences[0]) if len(differences) else length

"""The verifier's cache: a radix tree of the tokens that it has read, with all that later tokens need of them.

Axes: T tokens, H hidden size, G key-value heads, D head size.
"""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from commonweight.model.attention import Tokens, shared_length

_MAX_SEGMENTS = 1 << 14  # `trim` looks at each, and each has a tensor for every layer


@dataclass(eq=False)
class Segment:
    """Tokens that follow the first `offset` of `parent`'s. Once they are read, it holds their states.

    `children` are by their offset and first token. `aging` is how many times faster than usual it grows old.
    """

    tokens_T: Tokens
    parent: "Segment | None" = None
    offset: int = 0
    start: int = 0  # the first token's position in its context
    aging: float = 1.0
    used_at: int = 0
    children: dict[tuple[int, int], "Segment"] = field(default_factory=dict)
    kv_2GTD: dict[int, Tensor] = field(default_factory=dict)  # by layer, each on its layer's device
    hidden_TH: Tensor | None = None

    def ancestors(self) -> "Path":
        """Return the path that leads up to the first token."""
        path, segment = [], self
        while segment.parent and segment.start:
            path.append((segment.parent, segment.offset))
            segment = segment.parent
        return path[::-1]


Path = list[tuple[Segment, int]]  # a context: so many tokens from the start of each segment


class RadixCache:
    """Holds each distinct prefix once, in segments of at most `segment_tokens`. `trim` cuts it to `max_tokens`."""

    def __init__(self, max_tokens: int, segment_tokens: int) -> None:
        self.max_tokens = max_tokens
        self._segment_tokens = segment_tokens
        self._root = Segment(np.empty(0, np.int64))
        self._segments: dict[Segment, None] = {}  # an ordered set
        self._clock = 0  # counts the tokens that were ever added
        self.tokens = 0

    def match(self, tokens_T: Tokens) -> Path:
        """Return the path of the longest prefix that is here, and mark it as used."""
        path: Path = []
        segment, offset, at = self._root, 0, 0
        while at < len(tokens_T) and (child := segment.children.get((offset, int(tokens_T[at])))):
            segment, offset = child, shared_length(child.tokens_T, tokens_T[at:])
            segment.used_at = self._clock
            path.append((segment, offset))
            at += offset
        return path

    def insert(self, tokens_T: Tokens, aging: float = 1.0) -> tuple[Path, list[Segment]]:
        """Return the path of all the tokens, and the segments that were added for it. The caller must read those."""
        path = self.match(tokens_T)
        known = len(path)
        for start in range(sum(length for _, length in path), len(tokens_T), self._segment_tokens):
            parent, offset = path[-1] if path else (self._root, 0)
            own_T = tokens_T[start : start + self._segment_tokens].copy()  # a view would keep the whole context
            segment = parent.children[offset, int(own_T[0])] = Segment(own_T, parent, offset, start, aging)
            self._segments[segment] = None
            self.tokens += len(own_T)
            self._clock += len(own_T)
            path.append((segment, len(own_T)))
        for segment, _ in path:
            segment.used_at = self._clock
        return path, [segment for segment, _ in path[known:]]

    def trim(self, needed: Iterable[Path] = ()) -> None:
        """Drop the oldest leaves until the rest is within the bound, or only the `needed` paths are left."""
        if not self._is_too_large():
            return
        spared = {self._root} | {segment for path in needed for segment, _ in path}
        order = {segment: number for number, segment in enumerate(self._segments)}

        def entry(segment: Segment) -> tuple[float, int, Segment]:
            return (segment.used_at - self._clock) * segment.aging, order[segment], segment

        leaves = [entry(each) for each in self._segments if not each.children and each not in spared]
        heapq.heapify(leaves)
        while leaves and self._is_too_large():
            parent = self._drop(heapq.heappop(leaves)[-1])
            if not parent.children and parent not in spared:
                heapq.heappush(leaves, entry(parent))

    def clear(self) -> None:
        for segment in reversed(list(self._segments)):
            self._drop(segment)

    def _is_too_large(self) -> bool:
        return self.tokens > self.max_tokens or len(self._segments) > _MAX_SEGMENTS

    def _drop(self, leaf: Segment) -> Segment:
        """Remove a leaf, and return its parent."""
        assert leaf.parent
        del self._segments[leaf], leaf.parent.children[leaf.offset, int(leaf.tokens_T[0])]
        self.tokens -= len(leaf.tokens_T)
        leaf.kv_2GTD, leaf.hidden_TH = {}, None  # at once, whoever still refers to it
        return leaf.parent

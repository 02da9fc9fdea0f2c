"""Contexts packed into one row with no padding, in which whatever they share stands once.

Each context adds a branch: the tokens after those that it shares with the one before. A branch attends only to its own
context, so time and memory grow with the contexts, and not with the square of the row.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from commonweight.rollout.attention import Layer, attend_causally, steered

_MAX_COPIES = 4  # of the row's keys and values, held at once as its branches' contexts


class PrefixTree:
    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._positions: list[int] = []
        self._branch_lengths: list[int] = []
        self._paths: list[list[int]] = []

    def add(self, context: list[int]) -> list[int]:
        """Returns the place of each of its tokens in the row."""
        last = self._paths[-1] if self._paths else []
        shared = shared_length([self.tokens[place] for place in last], context)
        if shared == len(context):
            return last[:shared]
        self._paths.append([*last[:shared], *range(len(self.tokens), len(self.tokens) + len(context) - shared)])
        self._branch_lengths.append(len(context) - shared)
        self.tokens += context[shared:]
        self._positions += range(shared, len(context))
        return self._paths[-1]

    def inputs(self, device: torch.device) -> dict[str, Any]:
        """For a model whose attention has been taken over."""
        tensor = partial(torch.tensor, device=device)
        places = tensor([place for path in self._paths for place in path])
        return steered(tensor([self.tokens]), tensor([self._positions]), partial(self._attend, places))

    def _attend(self, places: Tensor, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        lengths = [len(path) for path in self._paths]
        own_queries = queries.split(self._branch_lengths, dim=2)
        if len(places) > _MAX_COPIES * len(self.tokens):  # so each copies its context in turn, and again for gradients
            attend = partial(checkpoint, _attend_within, layer, use_reentrant=False, preserve_rng_state=False)
            pairs = zip(own_queries, places.split(lengths), strict=True)
            return torch.cat([attend(own, keys, values, path) for own, path in pairs], dim=1)
        contexts = (each.index_select(2, places).split(lengths, dim=2) for each in (keys, values))
        branches = zip(own_queries, *contexts, strict=True)
        return torch.cat([attend_causally(layer, *branch) for branch in branches], dim=1)


def _attend_within(layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, path: Tensor) -> Tensor:
    return attend_causally(layer, queries, keys.index_select(2, path), values.index_select(2, path))


def shared_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))

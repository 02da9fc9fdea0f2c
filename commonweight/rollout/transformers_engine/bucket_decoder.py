"""The fast path: each turn has a row of cache that is written in place, and joins or leaves without moving the rest.

Rows lie on shelves by length, each twice the last, so a short turn never pays for attending beside a long one.

Axes: L layers, 2 for keys and values, N rows, H query heads, G key-value heads, T tokens, D values of a head.
"""

from collections import Counter
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from commonweight.model.attention import Attend, Layer, attend_causally, steered, visible
from commonweight.model.prefix_cache import PrefixCache
from commonweight.rollout.transformers_engine.decoder import RunningTurn
from commonweight.runtime.workers import raise_if_interrupted

_SHORTEST_SHELF = 128


class BucketDecoder:
    """For a model whose attention has been taken over. Prompts are read `chunk_tokens` at a time."""

    def __init__(self, model: PreTrainedModel, chunk_tokens: int, prefix_bytes: int) -> None:
        self._model = model
        self._chunk_tokens = chunk_tokens
        self._prefixes = PrefixCache(prefix_bytes)
        self._shelves: dict[int, _Shelf] = {}
        self._ended: list[RunningTurn] = []
        self._token_L2GD = self._cache_of_a_token()

    def add(self, turns: list[RunningTurn]) -> None:
        """Reads all but the last token of each, which is left to `next_logits`."""
        self._clear_away()
        for shelf, count in Counter(map(self._shelf_for, turns)).items():
            shelf.make_room(count)
        for turn in turns:
            tokens = turn.context[:-1]
            row_L2GTD = self._shelf_for(turn).add(turn)
            known = self._prefixes.recall(tokens, row_L2GTD)
            for start in range(known, len(tokens), self._chunk_tokens):
                raise_if_interrupted()
                self._read(tokens[start : start + self._chunk_tokens], start, partial(_prefill, row_L2GTD, start))
            if known < len(tokens):
                self._prefixes.keep(tokens, row_L2GTD)

    def remove(self, turn: RunningTurn) -> None:
        self._ended.append(turn)  # clearing it away takes memory, which only the other two methods may run out of

    def next_logits(self) -> tuple[list[RunningTurn], Tensor]:
        self._clear_away()
        self._move_up()
        shelves = list(self._shelves.values())
        turns = [turn for shelf in shelves for turn in shelf.turns]
        sizes, steps = [len(shelf.turns) for shelf in shelves], [shelf.step() for shelf in shelves]

        def attend(layer: Layer, *inputs: Tensor) -> Tensor:
            parts = zip(steps, *(each.split(sizes) for each in inputs), strict=True)
            return torch.cat([step(layer, queries, keys, values) for step, queries, keys, values in parts])

        inputs_N2 = torch.tensor([(turn.last_token, turn.length - 1) for turn in turns], device=self._model.device)
        arguments = steered(inputs_N2[:, :1], inputs_N2[:, 1:], steps[0] if len(steps) == 1 else attend)
        return turns, self._model(**arguments, use_cache=False).logits[:, -1].float()

    def _clear_away(self) -> None:
        for turn in self._ended:
            shelf = next(shelf for shelf in self._shelves.values() if turn in shelf.turns)
            if turn.finished:
                self._prefixes.keep(turn.context[:-1], shelf.row(turn))
            self._take_off(shelf, turn)
        self._ended.clear()

    def _move_up(self) -> None:
        for shelf in list(self._shelves.values()):
            for turn in [turn for turn in shelf.turns if turn.length > shelf.length]:
                self._shelf_for(turn).add(turn)[..., : shelf.length, :] = shelf.row(turn)
                self._take_off(shelf, turn)

    def _take_off(self, shelf: "_Shelf", turn: RunningTurn) -> None:
        shelf.remove(turn)
        if not shelf.turns:
            del self._shelves[shelf.length]

    def _shelf_for(self, turn: RunningTurn) -> "_Shelf":
        length = max(_SHORTEST_SHELF, 1 << (turn.length - 1).bit_length())
        if length not in self._shelves:
            self._shelves[length] = _Shelf(self._token_L2GD, length)
        return self._shelves[length]

    def _read(self, tokens: list[int], start: int, attend: Attend) -> None:
        tokens_1T = torch.tensor([tokens], device=self._model.device)
        positions_1T = torch.arange(start, start + len(tokens), device=self._model.device)[None]
        self._model.base_model(**steered(tokens_1T, positions_1T, attend), use_cache=False)

    def _cache_of_a_token(self) -> Tensor:
        layers = []

        def attend(layer: Layer, queries_1H1D: Tensor, keys_1G1D: Tensor, values_1G1D: Tensor) -> Tensor:
            layers.append(torch.cat([keys_1G1D, values_1G1D])[:, :, 0])
            return queries_1H1D.transpose(1, 2)

        self._read([0], 0, attend)
        return torch.stack(layers)


class _Shelf:
    """Its turns fill its first rows. What lies past a turn's end is masked, and is finite: zeros, or an old turn's."""

    def __init__(self, token_L2GD: Tensor, length: int) -> None:
        self.length = length
        self.turns: list[RunningTurn] = []
        self._token_L2GD = token_L2GD
        self._cache_NL2GTD = _empty_cache(token_L2GD, 0, length)

    def row(self, turn: RunningTurn) -> Tensor:
        return self._cache_NL2GTD[self.turns.index(turn)]

    def make_room(self, turns: int) -> None:
        if len(self.turns) + turns > len(self._cache_NL2GTD):
            self._resize(max(len(self.turns) + turns, 2 * len(self.turns)))

    def add(self, turn: RunningTurn) -> Tensor:
        self.make_room(1)
        self.turns.append(turn)
        return self._cache_NL2GTD[len(self.turns) - 1]

    def remove(self, turn: RunningTurn) -> None:
        row, last = self.turns.index(turn), self.turns.pop()
        if last is not turn:
            self.turns[row] = last
            self._cache_NL2GTD[row, ..., : last.length, :] = self._cache_NL2GTD[len(self.turns), ..., : last.length, :]
        if 0 < len(self.turns) <= len(self._cache_NL2GTD) // 4:
            self._resize(2 * len(self.turns))

    def step(self) -> Attend:
        """The attention of each turn's last token, whose keys and values it also stores."""
        longest = max(turn.length for turn in self.turns)
        cache_NL2GTD = self._cache_NL2GTD[: len(self.turns), ..., :longest, :]
        positions_N = torch.tensor([turn.length - 1 for turn in self.turns], device=cache_NL2GTD.device)
        rows_N = torch.arange(len(self.turns), device=cache_NL2GTD.device)
        mask: Callable[[int | None], Tensor] = cache(partial(_additive_mask, positions_N, longest, cache_NL2GTD.dtype))

        def attend(layer: Layer, queries_NH1D: Tensor, keys_NG1D: Tensor, values_NG1D: Tensor) -> Tensor:
            keys_NGTD, values_NGTD = cache_NL2GTD[:, layer.number].unbind(1)
            keys_NGTD[rows_N, :, positions_N] = keys_NG1D[:, :, 0]
            values_NGTD[rows_N, :, positions_N] = values_NG1D[:, :, 0]
            # Heads that share keys pose as several queries of one head, so those keys are read once.
            queries_NGQD = queries_NH1D[:, :, 0].unflatten(1, (keys_NGTD.shape[1], -1))
            attended_NGQD = _attend_few(queries_NGQD, keys_NGTD, values_NGTD, mask(layer.window), layer.scale)
            return attended_NGQD.flatten(1, 2)[:, None]

        return attend

    def _resize(self, rows: int) -> None:
        old_NL2GTD = self._cache_NL2GTD[: len(self.turns)]
        self._cache_NL2GTD = _empty_cache(self._token_L2GD, rows, self.length)
        self._cache_NL2GTD[: len(self.turns)] = old_NL2GTD


def _empty_cache(token_L2GD: Tensor, rows: int, length: int) -> Tensor:
    """[N, L, 2, G, T, D]. In memory a layer's rows lie together, so that they are one batch of matrices."""
    layers, _, heads, width = token_L2GD.shape
    return token_L2GD.new_zeros(layers, 2, rows, heads, length, width).movedim(2, 0)


def _attend_few(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    if not queries.is_cpu:
        return scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    # On a CPU the fused kernel spends longer on setting up each head than on its few queries.
    scores = torch.add(mask, queries @ keys.mT, alpha=scale or queries.shape[-1] ** -0.5)
    return scores.softmax(-1) @ values


def _prefill(row_L2GTD: Tensor, start: int, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    cache_2GTD = row_L2GTD[layer.number, :, :, : start + keys.shape[2]]
    cache_2GTD[0, :, start:], cache_2GTD[1, :, start:] = keys[0], values[0]
    return attend_causally(layer, queries, cache_2GTD[:1], cache_2GTD[1:])


def _additive_mask(positions_N: Tensor, keys: int, dtype: torch.dtype, window: int | None) -> Tensor:
    return visible(positions_N, keys, window)[:, None, None].to(dtype).log()

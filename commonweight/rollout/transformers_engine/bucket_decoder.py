"""The fast path: a KV cache in which each turn has its own row, written in place.

Turns join and leave without the batch being copied. Rows are kept in buckets by length, each twice as long as the last,
so a short turn never pays for padding to a long one.

Axes: L layers, 2 for keys and values, N rows, H query heads, G key-value heads, T tokens, D head size.
"""

from collections import Counter
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel

from commonweight.model.attention import AttentionFn, LayerInfo, attend_causally, causal_mask, hooked_inputs
from commonweight.model.prefix_cache import PrefixCache
from commonweight.rollout.transformers_engine.decoder import RunningTurn
from commonweight.runtime.workers import raise_if_interrupted

_SHORTEST_BUCKET = 128


class BucketDecoder:
    """A `Decoder` for a model with the attention hook.

    It prefills `chunk_tokens` at a time, and keeps up to `prefix_bytes` of recent prefixes.
    """

    def __init__(self, model: PreTrainedModel, chunk_tokens: int, prefix_bytes: int) -> None:
        self._model = model
        self._chunk_tokens = chunk_tokens
        self._prefix_cache = PrefixCache(prefix_bytes)
        self._buckets: dict[int, _Bucket] = {}
        self._removed: list[RunningTurn] = []
        self._token_L2GD = self._kv_of_one_token()

    def add(self, turns: list[RunningTurn]) -> None:
        """Prefill all but the last token of each turn, which is left to `next_logits`."""
        self._free_removed()
        for bucket, count in Counter(map(self._bucket_for, turns)).items():
            bucket.reserve(count)
        for turn in turns:
            tokens = turn.context[:-1]
            row_L2GTD = self._bucket_for(turn).add(turn)
            cached = self._prefix_cache.restore(tokens, row_L2GTD)
            for start in range(cached, len(tokens), self._chunk_tokens):
                raise_if_interrupted()
                chunk = tokens[start : start + self._chunk_tokens]
                self._forward(chunk, start, partial(_prefill_attention, row_L2GTD, start))
            if cached < len(tokens):
                self._prefix_cache.store(tokens, row_L2GTD)

    def remove(self, turn: RunningTurn) -> None:
        self._removed.append(turn)  # freeing its row allocates, and only the other two methods may run out of memory

    def next_logits(self) -> tuple[list[RunningTurn], Tensor]:
        self._free_removed()
        self._promote_outgrown()
        buckets = list(self._buckets.values())
        turns = [turn for bucket in buckets for turn in bucket.turns]
        sizes, attends = [len(bucket.turns) for bucket in buckets], [bucket.attention() for bucket in buckets]

        def attend(layer: LayerInfo, *inputs: Tensor) -> Tensor:
            parts = zip(attends, *(each.split(sizes) for each in inputs), strict=True)
            return torch.cat([each(layer, queries, keys, values) for each, queries, keys, values in parts])

        inputs_N2 = torch.tensor([(turn.last_token, turn.length - 1) for turn in turns], device=self._model.device)
        arguments = hooked_inputs(inputs_N2[:, :1], inputs_N2[:, 1:], attends[0] if len(attends) == 1 else attend)
        return turns, self._model(**arguments, use_cache=False).logits[:, -1].float()

    def _free_removed(self) -> None:
        """Free the rows of removed turns. A finished turn's KV cache is kept for its episode's next turn."""
        for turn in self._removed:
            bucket = next(bucket for bucket in self._buckets.values() if turn in bucket.turns)
            if turn.finished:
                self._prefix_cache.store(turn.context[:-1], bucket.row(turn))
            self._release(bucket, turn)
        self._removed.clear()

    def _promote_outgrown(self) -> None:
        """Move each turn that has outgrown its bucket to the next one."""
        for bucket in list(self._buckets.values()):
            for turn in [turn for turn in bucket.turns if turn.length > bucket.length]:
                self._bucket_for(turn).add(turn)[..., : bucket.length, :] = bucket.row(turn)
                self._release(bucket, turn)

    def _release(self, bucket: "_Bucket", turn: RunningTurn) -> None:
        bucket.remove(turn)
        if not bucket.turns:
            del self._buckets[bucket.length]

    def _bucket_for(self, turn: RunningTurn) -> "_Bucket":
        length = max(_SHORTEST_BUCKET, 1 << (turn.length - 1).bit_length())
        if length not in self._buckets:
            self._buckets[length] = _Bucket(self._token_L2GD, length)
        return self._buckets[length]

    def _forward(self, tokens: list[int], start: int, attend: AttentionFn) -> None:
        tokens_1T = torch.tensor([tokens], device=self._model.device)
        positions_1T = torch.arange(start, start + len(tokens), device=self._model.device)[None]
        self._model.base_model(**hooked_inputs(tokens_1T, positions_1T, attend), use_cache=False)

    def _kv_of_one_token(self) -> Tensor:
        """Return one token's keys and values, [L, 2, G, D], which give the cache its shape, dtype and device."""
        layers = []

        def attend(layer: LayerInfo, queries_1H1D: Tensor, keys_1G1D: Tensor, values_1G1D: Tensor) -> Tensor:
            layers.append(torch.cat([keys_1G1D, values_1G1D])[:, :, 0])
            return queries_1H1D.transpose(1, 2)

        self._forward([0], 0, attend)
        return torch.stack(layers)


class _Bucket:
    """The KV cache of turns of up to `length` tokens, which fill its first rows.

    What lies past a turn's end is masked, and is finite: zeros, or an old turn's keys and values.
    """

    def __init__(self, token_L2GD: Tensor, length: int) -> None:
        self.length = length
        self.turns: list[RunningTurn] = []
        self._token_L2GD = token_L2GD
        self._cache_NL2GTD = _empty_cache(token_L2GD, 0, length)

    def row(self, turn: RunningTurn) -> Tensor:
        return self._cache_NL2GTD[self.turns.index(turn)]

    def reserve(self, turns: int) -> None:
        """Grow the cache, if need be, to hold `turns` more."""
        if len(self.turns) + turns > len(self._cache_NL2GTD):
            self._resize(max(len(self.turns) + turns, 2 * len(self.turns)))

    def add(self, turn: RunningTurn) -> Tensor:
        """Give the turn a row, and return that row, [L, 2, G, T, D]."""
        self.reserve(1)
        self.turns.append(turn)
        return self._cache_NL2GTD[len(self.turns) - 1]

    def remove(self, turn: RunningTurn) -> None:
        """Move the last row into the turn's, and shrink the cache once it is three quarters empty."""
        row, last = self.turns.index(turn), self.turns.pop()
        if last is not turn:
            self.turns[row] = last
            self._cache_NL2GTD[row, ..., : last.length, :] = self._cache_NL2GTD[len(self.turns), ..., : last.length, :]
        if 0 < len(self.turns) <= len(self._cache_NL2GTD) // 4:
            self._resize(2 * len(self.turns))

    def attention(self) -> AttentionFn:
        """Return the attention function of one decode step, which also caches each turn's new keys and values."""
        longest = max(turn.length for turn in self.turns)
        cache_NL2GTD = self._cache_NL2GTD[: len(self.turns), ..., :longest, :]
        positions_N = torch.tensor([turn.length - 1 for turn in self.turns], device=cache_NL2GTD.device)
        rows_N = torch.arange(len(self.turns), device=cache_NL2GTD.device)
        mask: Callable[[int | None], Tensor] = cache(partial(_additive_mask, positions_N, longest, cache_NL2GTD.dtype))

        def attend(layer: LayerInfo, queries_NH1D: Tensor, keys_NG1D: Tensor, values_NG1D: Tensor) -> Tensor:
            keys_NGTD, values_NGTD = cache_NL2GTD[:, layer.layer_idx].unbind(1)
            keys_NGTD[rows_N, :, positions_N] = keys_NG1D[:, :, 0]
            values_NGTD[rows_N, :, positions_N] = values_NG1D[:, :, 0]
            # Under GQA, the heads of a group become several queries of one head, so that its keys are read once.
            queries_NGQD = queries_NH1D[:, :, 0].unflatten(1, (keys_NGTD.shape[1], -1))
            attended_NGQD = _decode_attention(queries_NGQD, keys_NGTD, values_NGTD, mask(layer.window), layer.scale)
            return attended_NGQD.flatten(1, 2)[:, None]

        return attend

    def _resize(self, rows: int) -> None:
        old_NL2GTD = self._cache_NL2GTD[: len(self.turns)]
        self._cache_NL2GTD = _empty_cache(self._token_L2GD, rows, self.length)
        self._cache_NL2GTD[: len(self.turns)] = old_NL2GTD


def _empty_cache(token_L2GD: Tensor, rows: int, length: int) -> Tensor:
    """Return zeros, [N, L, 2, G, T, D]. A layer's rows are contiguous, so that they are one batch of matrices."""
    layers, _, heads, width = token_L2GD.shape
    return token_L2GD.new_zeros(layers, 2, rows, heads, length, width).movedim(2, 0)


def _decode_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    if not queries.is_cpu:
        return scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    # On a CPU the fused kernel spends longer on setting up each head than on its few queries.
    scores = torch.add(mask, queries @ keys.mT, alpha=scale or queries.shape[-1] ** -0.5)
    return scores.softmax(-1) @ values


def _prefill_attention(
    row_L2GTD: Tensor, start: int, layer: LayerInfo, queries: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """Cache the keys and values of a chunk that begins at position `start`, and attend to the row so far."""
    cache_2GTD = row_L2GTD[layer.layer_idx, :, :, : start + keys.shape[2]]
    cache_2GTD[0, :, start:], cache_2GTD[1, :, start:] = keys[0], values[0]
    return attend_causally(layer, queries, cache_2GTD[:1], cache_2GTD[1:])


def _additive_mask(positions_N: Tensor, keys: int, dtype: torch.dtype, window: int | None) -> Tensor:
    return causal_mask(positions_N, keys, window)[:, None, None].to(dtype).log()

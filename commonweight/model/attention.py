"""Takes over a model's attention, so that the engine and the scorer decide what each token sees, with no padding.

Axes: N rows, H query heads, G key-value heads, Q queries, T keys, D values of a head.

Contexts packed into one row with no padding, in which whatever they share stands once.

Each context adds a branch: the tokens after those that it shares with the one before. A branch attends only to its own
context, so time and memory grow with the contexts, and not with the square of the row.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

# These mix tokens only through plain softmax attention, and know positions only from `position_ids`.
FAST_ARCHITECTURES = frozenset(
    {
        *("cohere", "gemma", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral"),
        *("olmo2", "olmo3", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3"),
    }
)
_IMPLEMENTATION = "commonweight"


_MAX_COPIES = 4  # of the row's keys and values, held at once as its branches' contexts


class Layer(NamedTuple):
    """With a `window`, a token sees that many tokens, itself included."""

    number: int
    scale: float | None
    window: int | None


Attend = Callable[[Layer, Tensor, Tensor, Tensor], Tensor]  # from [N, H, Q, D] and twice [N, G, Q, D], to [N, Q, H, D]


def take_over(model: PreTrainedModel) -> bool:
    """Whether `model` now obeys `steered`. Any other call of it goes as before."""
    config = model.config
    if config.model_type not in FAST_ARCHITECTURES or config._attn_implementation not in ("sdpa", _IMPLEMENTATION):
        return False
    config._attn_implementation = _IMPLEMENTATION
    return True


def steered(tokens_NQ: Tensor, positions_NQ: Tensor, attend: Attend) -> dict[str, Any]:
    """The arguments of a forward pass in which `attend` stands in for each layer's attention."""
    unused_mask = tokens_NQ.new_zeros(1, 1, 1, 1, dtype=torch.bool)  # given one with four axes, it builds none
    return {"input_ids": tokens_NQ, "position_ids": positions_NQ, "attention_mask": unused_mask, "attend": attend}


def attend_causally(layer: Layer, queries_NHQD: Tensor, keys_NGTD: Tensor, values_NGTD: Tensor) -> Tensor:
    """The queries are those of the last Q of the T tokens. Returns [N, Q, H, D]."""
    queries, keys = queries_NHQD.shape[2], keys_NGTD.shape[2]
    earlier = keys - queries
    mask_QT = None
    if earlier > queries or (layer.window and keys > layer.window):
        mask_QT = visible(torch.arange(earlier, keys, device=keys_NGTD.device), keys, layer.window)
    elif earlier:  # the causal kernel skips half of its work, which pays for a few idle queries
        queries_NHQD = pad(queries_NHQD, (0, 0, earlier, 0))
    if not keys_NGTD.is_cpu:  # elsewhere, most kernels fall back to a whole score matrix if heads are shared
        sharing = queries_NHQD.shape[1] // keys_NGTD.shape[1]
        keys_NGTD, values_NGTD = (each.repeat_interleave(sharing, dim=1) for each in (keys_NGTD, values_NGTD))
    attended_NHQD = scaled_dot_product_attention(
        *(queries_NHQD, keys_NGTD, values_NGTD, mask_QT),
        is_causal=mask_QT is None,
        scale=layer.scale,
        enable_gqa=keys_NGTD.is_cpu,
    )
    return attended_NHQD[:, :, -queries:].transpose(1, 2)


def visible(positions_Q: Tensor, keys: int, window: int | None) -> Tensor:
    """[Q, T]: which of the first `keys` positions the token at each of `positions_Q` sees."""
    distances_QT = positions_Q[:, None] - torch.arange(keys, device=positions_Q.device)
    return (distances_QT >= 0) & (distances_QT < (window or keys))


def _attention(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, *rest: Any, attend: Attend | None = None, **options: Any
) -> tuple[Tensor, None]:
    if attend is None:
        return sdpa_attention_forward(module, queries, keys, values, *rest, **options)
    return attend(Layer(module.layer_idx, options.get("scaling"), _window(module)), queries, keys, values), None


def _window(module: Any) -> int | None:
    config = module.config
    kinds = getattr(config, "layer_types", None)
    # A config file may hold a window that its architecture knows nothing of.
    if not hasattr(type(config), "sliding_window") or (kinds and kinds[module.layer_idx] != "sliding_attention"):
        return None
    return config.sliding_window or None


AttentionInterface.register(_IMPLEMENTATION, _attention)
AttentionMaskInterface.register(_IMPLEMENTATION, sdpa_mask)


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

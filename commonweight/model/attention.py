"""An attention hook that lets the caller decide what each token attends to, and the prefix tree built on it.

The engine uses the hook to attend to its own KV cache, and the scorer to pack sequences into one row without padding.

Axes: N rows, H query heads, G key-value heads, Q queries, T keys, D head size.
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
_MAX_KV_COPIES = 4  # of the row's keys and values that a prefix tree may gather at once


class LayerInfo(NamedTuple):
    """The layer that calls the hook. With a sliding `window`, a token attends to that many, itself included."""

    layer_idx: int
    scale: float | None
    window: int | None


# From queries [N, H, Q, D], and keys and values [N, G, Q, D], to the output [N, Q, H, D].
AttentionFn = Callable[[LayerInfo, Tensor, Tensor, Tensor], Tensor]


def install_attention_hook(model: PreTrainedModel) -> bool:
    """Make `model` accept `hooked_inputs`, and return whether it supports that. Other calls are unaffected."""
    config = model.config
    if config.model_type not in FAST_ARCHITECTURES or config._attn_implementation not in ("sdpa", _IMPLEMENTATION):
        return False
    config._attn_implementation = _IMPLEMENTATION
    return True


def hooked_inputs(tokens_NQ: Tensor, positions_NQ: Tensor, attend: AttentionFn) -> dict[str, Any]:
    """Return the arguments of a forward pass in which `attend` replaces each layer's attention."""
    unused_mask = tokens_NQ.new_zeros(1, 1, 1, 1, dtype=torch.bool)  # stops transformers from building a mask
    return {"input_ids": tokens_NQ, "position_ids": positions_NQ, "attention_mask": unused_mask, "attend": attend}


def attend_causally(layer: LayerInfo, queries_NHQD: Tensor, keys_NGTD: Tensor, values_NGTD: Tensor) -> Tensor:
    """Return causal attention, [N, Q, H, D], for the queries of the last Q of the T tokens."""
    queries, keys = queries_NHQD.shape[2], keys_NGTD.shape[2]
    cached = keys - queries
    mask_QT = None
    if cached > queries or (layer.window and keys > layer.window):
        mask_QT = causal_mask(torch.arange(cached, keys, device=keys_NGTD.device), keys, layer.window)
    elif cached:  # the causal kernel skips half of its work, which pays for a few padded queries
        queries_NHQD = pad(queries_NHQD, (0, 0, cached, 0))
    if not keys_NGTD.is_cpu:  # under GQA, most GPU kernels fall back to a whole score matrix
        group_size = queries_NHQD.shape[1] // keys_NGTD.shape[1]
        keys_NGTD, values_NGTD = (each.repeat_interleave(group_size, dim=1) for each in (keys_NGTD, values_NGTD))
    attended_NHQD = scaled_dot_product_attention(
        *(queries_NHQD, keys_NGTD, values_NGTD, mask_QT),
        is_causal=mask_QT is None,
        scale=layer.scale,
        enable_gqa=keys_NGTD.is_cpu,
    )
    return attended_NHQD[:, :, -queries:].transpose(1, 2)


def causal_mask(positions_Q: Tensor, keys: int, window: int | None) -> Tensor:
    """Return a boolean [Q, T]: which of the first `keys` positions the token at each of `positions_Q` attends to."""
    distances_QT = positions_Q[:, None] - torch.arange(keys, device=positions_Q.device)
    return (distances_QT >= 0) & (distances_QT < (window or keys))


def _attention_hook(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    *rest: Any,
    attend: AttentionFn | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if attend is None:
        return sdpa_attention_forward(module, queries, keys, values, *rest, **options)
    layer = LayerInfo(module.layer_idx, options.get("scaling"), _sliding_window(module))
    return attend(layer, queries, keys, values), None


def _sliding_window(module: Any) -> int | None:
    config = module.config
    layer_types = getattr(config, "layer_types", None)
    # A config file may hold a window that its architecture knows nothing of.
    if not hasattr(type(config), "sliding_window"):
        return None
    if layer_types and layer_types[module.layer_idx] != "sliding_attention":
        return None
    return config.sliding_window or None


AttentionInterface.register(_IMPLEMENTATION, _attention_hook)
AttentionMaskInterface.register(_IMPLEMENTATION, sdpa_mask)


class PrefixTree:
    """Packs several contexts into one row without padding, in which a shared prefix appears once.

    Each context adds a branch: its tokens after the prefix that it shares with the previous context. A branch attends
    only to its own context, so time and memory grow with the contexts and not with the square of the row.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._positions: list[int] = []
        self._branch_lengths: list[int] = []
        self._paths: list[list[int]] = []

    def add(self, context: list[int]) -> list[int]:
        """Add a context, and return the index in the row of each of its tokens."""
        last = self._paths[-1] if self._paths else []
        shared = shared_length([self.tokens[index] for index in last], context)
        if shared == len(context):
            return last[:shared]
        self._paths.append([*last[:shared], *range(len(self.tokens), len(self.tokens) + len(context) - shared)])
        self._branch_lengths.append(len(context) - shared)
        self.tokens += context[shared:]
        self._positions += range(shared, len(context))
        return self._paths[-1]

    def inputs(self, device: torch.device) -> dict[str, Any]:
        """Return the arguments of a forward pass over the row, for a model with the attention hook."""
        tensor = partial(torch.tensor, device=device)
        indices = tensor([index for path in self._paths for index in path])
        return hooked_inputs(tensor([self.tokens]), tensor([self._positions]), partial(self._attend, indices))

    def _attend(self, indices: Tensor, layer: LayerInfo, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        lengths = [len(path) for path in self._paths]
        branch_queries = queries.split(self._branch_lengths, dim=2)
        if len(indices) > _MAX_KV_COPIES * len(self.tokens):
            # To bound memory, gather one branch's keys and values at a time, and again in the backward pass.
            attend = partial(checkpoint, _attend_to_path, layer, use_reentrant=False, preserve_rng_state=False)
            pairs = zip(branch_queries, indices.split(lengths), strict=True)
            return torch.cat([attend(each, keys, values, path) for each, path in pairs], dim=1)
        contexts = (each.index_select(2, indices).split(lengths, dim=2) for each in (keys, values))
        branches = zip(branch_queries, *contexts, strict=True)
        return torch.cat([attend_causally(layer, *branch) for branch in branches], dim=1)


def _attend_to_path(layer: LayerInfo, queries: Tensor, keys: Tensor, values: Tensor, path: Tensor) -> Tensor:
    return attend_causally(layer, queries, keys.index_select(2, path), values.index_select(2, path))


def shared_length(first: list[int], second: list[int]) -> int:
    """Return the length of the longest common prefix."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))

"""An attention hook that lets the caller decide what each token attends to, and the prefix tree built on it.

The engine uses the hook to attend to its own KV cache, and the scorer to pack sequences into one row without padding.

Axes: N rows, H query heads, G key-value heads, Q queries, T keys, D head size.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from commonweight.model.devices import send

# These mix tokens only through plain softmax attention, and know positions only from `position_ids`.
FAST_ARCHITECTURES = frozenset(
    {
        *("cohere", "gemma", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral"),
        *("olmo2", "olmo3", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3"),
    }
)
_IMPLEMENTATION = "commonweight"
_MAX_KV_COPIES = 4  # of the row's keys and values that a prefix tree may gather at once
_MAX_MASK_ELEMENTS = 2**26

Tokens = NDArray[np.int64]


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
    if not keys_NGTD.is_cpu:  # under GQA, most GPU kernels fall back to a whole score matrix
        group_size = queries_NHQD.shape[1] // keys_NGTD.shape[1]
        keys_NGTD, values_NGTD = (each.repeat_interleave(group_size, dim=1) for each in (keys_NGTD, values_NGTD))
    attend = partial(scaled_dot_product_attention, scale=layer.scale, enable_gqa=keys_NGTD.is_cpu)
    if cached <= queries and keys <= (layer.window or keys):
        if cached:  # the causal kernel skips half of its work, which pays for a few padded queries
            queries_NHQD = pad(queries_NHQD, (0, 0, cached, 0))
        return attend(queries_NHQD, keys_NGTD, values_NGTD, is_causal=True)[:, :, -queries:].transpose(1, 2)
    blocks, end = [], cached
    for block_NHQD in queries_NHQD.split(max(_MAX_MASK_ELEMENTS // keys, 1), dim=2):
        start, end = end, end + block_NHQD.shape[2]
        mask_QT = causal_mask(torch.arange(start, end, device=keys_NGTD.device), end, layer.window)
        blocks.append(attend(block_NHQD, keys_NGTD[:, :, :end], values_NGTD[:, :, :end], mask_QT).transpose(1, 2))
    return torch.cat(blocks, dim=1)


def causal_mask(positions_Q: Tensor, keys: int, window: int | None) -> Tensor:
    """Return a boolean [Q, T]: which of the first `keys` positions the token at each of `positions_Q` attends to."""
    keys_T = torch.arange(keys, device=positions_Q.device)
    mask_QT = keys_T <= positions_Q[:, None]
    return mask_QT & (keys_T > positions_Q[:, None] - window) if window else mask_QT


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
        self._branches: list[Tokens] = []
        self._paths: list[Tokens] = []
        self._last_T: Tokens = np.empty(0, np.int64)
        self._size = 0

    def add(self, context_T: Tokens) -> Tokens:
        """Add a context, and return the index in the row of each of its tokens."""
        shared = shared_length(self._last_T, context_T)
        path_T = self._paths[-1][:shared] if shared else np.empty(0, np.int64)
        if added := len(context_T) - shared:
            path_T = np.concatenate([path_T, np.arange(self._size, self._size + added)])
            self._paths.append(path_T)
            self._branches.append(context_T[shared:])
            self._last_T = context_T
            self._size += added
        return path_T

    def inputs(self, device: torch.device) -> dict[str, Any]:
        """Return the arguments of a forward pass over the row, for a model with the attention hook."""
        positions = [np.arange(len(p) - len(b), len(p)) for p, b in zip(self._paths, self._branches, strict=True)]
        tokens, positions_T, indices = (
            tensor_on(device, np.concatenate(parts)) for parts in (self._branches, positions, self._paths)
        )
        return hooked_inputs(tokens[None], positions_T[None], partial(self._attend, indices))

    def _attend(self, indices: Tensor, layer: LayerInfo, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        indices = indices.to(keys.device)  # a model's layers may be on several
        lengths = [len(path) for path in self._paths]
        branch_queries = queries.split([len(branch) for branch in self._branches], dim=2)
        if len(indices) > _MAX_KV_COPIES * self._size:
            # To bound memory, gather one branch's keys and values at a time, and again in the backward pass.
            attend = partial(checkpoint, _attend_to_path, layer, use_reentrant=False, preserve_rng_state=False)
            pairs = zip(branch_queries, indices.split(lengths), strict=True)
            return torch.cat([attend(each, keys, values, path) for each, path in pairs], dim=1)
        contexts = (each.index_select(2, indices).split(lengths, dim=2) for each in (keys, values))
        branches = zip(branch_queries, *contexts, strict=True)
        return torch.cat([attend_causally(layer, *branch) for branch in branches], dim=1)


def _attend_to_path(layer: LayerInfo, queries: Tensor, keys: Tensor, values: Tensor, path: Tensor) -> Tensor:
    return attend_causally(layer, queries, keys.index_select(2, path), values.index_select(2, path))


def shared_length(first_T: Tokens, second_T: Tokens) -> int:
    """Return the length of the longest common prefix."""
    length = min(len(first_T), len(second_T))
    differences = np.flatnonzero(first_T[:length] != second_T[:length])
    return int(differences[0]) if len(differences) else length


def tensor_on(device: torch.device, integers: ArrayLike) -> Tensor:
    """Return token ids or indices on `device`, without waiting for it."""
    return send(torch.from_numpy(np.asarray(integers, np.int64)), device)

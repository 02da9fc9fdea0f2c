"""Random models small enough to build in milliseconds, one for each family of attention and cache."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

_COMMON = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "llama": _COMMON,
    "qwen3": _COMMON | {"head_dim": 16},
    "gemma": _COMMON | {"head_dim": 16},
    "gemma3_text": _COMMON
    | {"head_dim": 16, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512},
    "mixtral": _COMMON | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2": _COMMON | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}
ARCHITECTURES = tuple(_SETTINGS)

_FEW_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_WINDOW = {"sliding_window": 5}
_WINDOW_IN_ONE_LAYER = _WINDOW | {"use_sliding_window": True, "layer_types": ["full_attention", "sliding_attention"]}
# What sets each apart from plain attention and a plain head.
QUIRKS: dict[str, dict[str, Any]] = {
    "cohere": {"logit_scale": 0.3},
    "gemma2": {"head_dim": 8, "final_logit_softcapping": 1.0},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.7},
    "llama": _WINDOW,  # which it ignores
    "mistral": _WINDOW,
    "mixtral": _WINDOW,
    "olmo3": _WINDOW_IN_ONE_LAYER,
    "phi3": _WINDOW,
    "qwen2": _WINDOW_IN_ONE_LAYER,
    "qwen2_moe": _FEW_EXPERTS | _WINDOW_IN_ONE_LAYER | {"shared_expert_intermediate_size": 16},
    "qwen3": _WINDOW_IN_ONE_LAYER,
    "qwen3_moe": _FEW_EXPERTS | _WINDOW | {"use_sliding_window": True},
    "smollm3": _WINDOW_IN_ONE_LAYER,
}


def tiny_model(
    architecture: str, *, vocab_size: int = 300, seed: int = 0, tied: bool = True, **overrides: Any
) -> PreTrainedModel:
    """In float32 and evaluation mode. Its weights are large enough for the context to decide what it says."""
    settings = {"initializer_range": 0.1, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    settings |= _SETTINGS.get(architecture, _COMMON) | overrides
    config = AutoConfig.for_model(architecture, vocab_size=vocab_size, tie_word_embeddings=tied, **settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()

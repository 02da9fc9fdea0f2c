"""LoRA through peft: the model is frozen as nodes will hold it, and only an adapter is trained and published."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import linear
from transformers import PreTrainedModel

from commonweight.errors import UsageError, missing_extra
from commonweight.model.config import PolicyFiles
from commonweight.model.loading import config_text
from commonweight.model.shards import LEFT, RIGHT, build_skeleton, checkpoint_tensors, full_tensor, to_bfloat16
from commonweight.trainer.config import LoraConfig

_ADAPTER = "default"


def add_adapter(model: PreTrainedModel, config: LoraConfig, frozen_dtype: torch.dtype) -> None:
    """Round the model's weights as they are published, freeze them in `frozen_dtype`, and add a float32 adapter."""
    try:
        import peft
    except ImportError:
        raise missing_extra("[train.lora]", "lora") from None
    skeleton = build_skeleton(config_text(model))
    published = {name: tensor.shape for name, tensor in checkpoint_tensors(skeleton, skeleton)}
    for weight in model.parameters():
        weight.data = to_bfloat16(weight.data).to(frozen_dtype)
    is_transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
    settings = peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha,
        target_modules=config.targets or _linear_layers(model, set(published)),
        fan_in_fan_out=is_transposed,
    )
    try:
        peft.inject_adapter_in_model(settings, model, _ADAPTER)
    except ValueError as error:
        raise UsageError(f"`train.lora.targets` doesn't fit this model: {str(error).splitlines()[0]}") from None
    for name, layer in _adapted_layers(model):
        if not isinstance(layer, peft.tuners.lora.Linear) or published.get(name) != layer.weight.shape:
            raise UsageError(f"LoRA can't be merged into {name}; leave it out of `train.lora.targets`.")
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()


def adapter_tensors(model: PreTrainedModel) -> Iterator[tuple[str, Tensor]]:
    """Yield two factors for each adapted weight, with peft's scale and layout folded in, so that nodes need no peft."""
    for name, layer in _adapted_layers(model):
        left = full_tensor(layer.lora_B[_ADAPTER].weight.detach()) * layer.scaling[_ADAPTER]
        right = full_tensor(layer.lora_A[_ADAPTER].weight.detach())
        if layer.fan_in_fan_out:
            left, right = right.T, left.T
        yield name + LEFT, to_bfloat16(left.contiguous())
        yield name + RIGHT, to_bfloat16(right.contiguous())


def read_adapter(policy: PolicyFiles, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the factors that `adapter_tensors` gave for a published policy."""
    return {name: factor.to(device, dtype, copy=True) for name, factor in load_file(policy.shards[-1]).items()}


@contextmanager
def using_adapter(model: PreTrainedModel, factors: dict[str, Tensor]) -> Iterator[None]:
    """Make the model's passes in the block use published `factors`, in place of the adapter that is being trained."""

    def forward(layer: Any, name: str, inputs: Tensor) -> Tensor:
        outputs: Tensor = layer.base_layer(inputs)
        left, right = factors[name + LEFT], factors[name + RIGHT]
        if layer.fan_in_fan_out:
            left, right = right.T, left.T
        return outputs + linear(linear(inputs, right), left)

    layers = dict(_adapted_layers(model))
    for name, layer in layers.items():
        vars(layer)["forward"] = partial(forward, layer, name)
    try:
        yield
    finally:
        for layer in layers.values():
            del vars(layer)["forward"]


def _linear_layers(model: PreTrainedModel, published: set[str]) -> list[str]:
    """Return the default targets: every linear layer but the head and those that are published under another name."""
    return [
        name
        for name, module in model.named_modules()
        if (isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D")
        and module is not model.get_output_embeddings()
        and f"{name}.weight" in published
    ]


def _adapted_layers(model: PreTrainedModel) -> Iterator[tuple[str, Any]]:
    return ((f"{name}.weight", module) for name, module in model.named_modules() if hasattr(module, "lora_A"))

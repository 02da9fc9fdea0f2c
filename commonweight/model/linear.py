"""Runs a model's float32 linear layers on oneDNN, on CPUs with AVX-512.

PyTorch gives float32 products on x86 to MKL, which on AMD's processors leaves AVX-512 idle. oneDNN, which PyTorch also
ships, uses it on all. Everywhere else PyTorch's own choice is as fast as any.

Axes: N rows, I inputs, O outputs.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn

_FEW_ROWS = 32  # up to this many rows, a product is faster with its operands swapped
_SMALLEST_WEIGHT = 2**16  # below this, setting up a kernel takes longer than any product
_TILE = 64  # a packed weight is padded to whole tiles, which would take more memory


def use_onednn(model: nn.Module) -> None:
    """Switch the model's linear layers to oneDNN, in place, wherever that is faster."""
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.numel() >= _SMALLEST_WEIGHT and _prefers_onednn(module.weight):
            module.__class__ = _OneDnnLinear


def pack_weights(model: nn.Module) -> None:
    """Convert the weights of the layers that `use_onednn` switched to oneDNN's blocked layout.

    A packed weight can't be trained, and can be changed only with `copy_weight`.
    """
    for module in model.modules():
        if isinstance(module, _OneDnnLinear) and all(size % _TILE == 0 for size in module.weight.shape):
            module.weight = nn.Parameter(_packed(module.weight), requires_grad=False)
            module.__class__ = _PackedLinear  # type: ignore[assignment]


def copy_weight(weight: Tensor, values: Tensor) -> None:
    """Copy `values` into `weight`, whether or not it is packed."""
    weight.copy_(_packed(values.float()) if weight.is_mkldnn else values)


def linear(inputs_NI: Tensor, weight_OI: Tensor) -> Tensor:
    """Return `inputs @ weight.T`, with the kernel that a layer has after `use_onednn`."""
    return (_onednn_product if _prefers_onednn(weight_OI) else nn.functional.linear)(inputs_NI, weight_OI)


class _OneDnnLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        # The layer may have been moved or cast since `use_onednn`.
        is_cpu_float32 = input.is_cpu and self.weight.dtype == torch.float32
        if not (is_cpu_float32 and input.numel()) or torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        multiply = _OneDnnProduct.apply if torch.is_grad_enabled() else _onednn_product
        outputs: Tensor = multiply(input.reshape(-1, self.in_features), self.weight).view(*input.shape[:-1], -1)
        return outputs if self.bias is None else outputs + self.bias


class _PackedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _onednn_linear(input, self.weight, self.bias)


class _OneDnnProduct(torch.autograd.Function):
    """`inputs @ weight.T` with a backward pass, which oneDNN's own operator lacks."""

    @staticmethod
    def forward(ctx: Any, inputs_NI: Tensor, weight_OI: Tensor) -> Tensor:
        ctx.save_for_backward(inputs_NI if weight_OI.requires_grad else None, weight_OI)
        return _onednn_product(inputs_NI, weight_OI)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (gradient_NO,), (inputs_NI, weight_OI) = gradients, ctx.saved_tensors
        for_inputs, for_weight = ctx.needs_input_grad
        return (
            _onednn_product(gradient_NO, weight_OI.T) if for_inputs else None,
            _onednn_product(gradient_NO.T, inputs_NI.T) if for_weight else None,
        )


def _prefers_onednn(weight: Tensor) -> bool:
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
    return weight.is_cpu and weight.dtype == torch.float32 and has_avx512


def _packed(weight_OI: Tensor) -> Tensor:
    return cast(Tensor, torch.ops.mkldnn._reorder_linear_weight.default(weight_OI, _FEW_ROWS))


def _onednn_product(inputs_NI: Tensor, weight_OI: Tensor) -> Tensor:
    if inputs_NI.shape[0] <= _FEW_ROWS and weight_OI.is_contiguous():
        return _onednn_linear(weight_OI, inputs_NI).t().contiguous()
    return _onednn_linear(inputs_NI, weight_OI)


def _onednn_linear(inputs: Tensor, weight_OI: Tensor, bias_O: Tensor | None = None) -> Tensor:
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise.default(inputs, weight_OI, bias_O, "none", [], ""))

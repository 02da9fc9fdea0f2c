"""The fastest matrix products for a model's linear layers.

PyTorch gives float32 products on x86 to MKL, which on AMD's processors leaves AVX-512 idle. oneDNN, which PyTorch also
ships, uses it on all. Everywhere else PyTorch's own choice is as fast as any.

Axes: N rows, I inputs, O outputs.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn

_FEW_ROWS = 32  # up to here, the weights are better streamed past the rows than the rows past the weights
_SMALLEST_WEIGHT = 2**16  # below this, setting up a kernel takes longer than any product
_TILE = 64  # a packed weight is padded to whole tiles, which would take more memory


def speed_up(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.numel() >= _SMALLEST_WEIGHT and _prefers_onednn(module.weight):
            module.__class__ = _OneDnnLinear


def pack(model: nn.Module) -> None:
    """After `speed_up`, lay weights out as oneDNN reads them. They can't then be trained, and need `overwrite`."""
    for module in model.modules():
        if isinstance(module, _OneDnnLinear) and all(size % _TILE == 0 for size in module.weight.shape):
            module.weight = nn.Parameter(_packed(module.weight), requires_grad=False)
            module.__class__ = _PackedLinear  # type: ignore[assignment]


def overwrite(weight: Tensor, values: Tensor) -> None:
    weight.copy_(_packed(values.float()) if weight.is_mkldnn else values)


def product(inputs_NI: Tensor, weight_OI: Tensor) -> Tensor:
    """`inputs @ weight.T`, as the layers of a model that was sped up compute it."""
    return (_onednn_product if _prefers_onednn(weight_OI) else nn.functional.linear)(inputs_NI, weight_OI)


def _prefers_onednn(weight: Tensor) -> bool:
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
    return weight.is_cpu and weight.dtype == torch.float32 and has_avx512


def _packed(weight_OI: Tensor) -> Tensor:
    return cast(Tensor, torch.ops.mkldnn._reorder_linear_weight.default(weight_OI, _FEW_ROWS))


def _onednn_linear(inputs: Tensor, weight_OI: Tensor, bias_O: Tensor | None = None) -> Tensor:
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise.default(inputs, weight_OI, bias_O, "none", [], ""))


def _onednn_product(inputs_NI: Tensor, weight_OI: Tensor) -> Tensor:
    if inputs_NI.shape[0] <= _FEW_ROWS and weight_OI.is_contiguous():
        return _onednn_linear(weight_OI, inputs_NI).t().contiguous()
    return _onednn_linear(inputs_NI, weight_OI)


class _PackedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _onednn_linear(input, self.weight, self.bias)


class _OneDnnLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        # The layer may have been moved or narrowed since it was sped up.
        if not (input.is_cpu and input.numel() and self.weight.dtype == torch.float32) or torch.is_autocast_enabled(
            "cpu"
        ):
            return super().forward(input)
        multiply = _Product.apply if torch.is_grad_enabled() else _onednn_product
        outputs: Tensor = multiply(input.reshape(-1, self.in_features), self.weight).view(*input.shape[:-1], -1)
        return outputs if self.bias is None else outputs + self.bias


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs_NI: Tensor, weight_OI: Tensor) -> Tensor:
        context.save_for_backward(inputs_NI if weight_OI.requires_grad else None, weight_OI)
        return _onednn_product(inputs_NI, weight_OI)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (gradient_NO,), (inputs_NI, weight_OI) = gradients, context.saved_tensors
        for_inputs, for_weight = context.needs_input_grad
        return (
            _onednn_product(gradient_NO, weight_OI.T) if for_inputs else None,
            _onednn_product(gradient_NO.T, inputs_NI.T) if for_weight else None,
        )

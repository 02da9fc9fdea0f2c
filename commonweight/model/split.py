"""Split arithmetic: float32's results from bfloat16 weights, on tensor cores.

Published weights are exactly bfloat16, so only a product's other factor has to be rounded. It is split into two
bfloat16 terms, which keep 16 of its 24 bits, and their products are summed in float32.

Axes: N rows, I inputs, O outputs, E experts.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from commonweight.errors import CommonweightError
from commonweight.model.devices import has_bfloat16_cores

aten = torch.ops.aten

_VIEWS = {aten.detach.default, aten.t.default, aten.transpose.int, aten.select.int, aten.slice.Tensor}
_LOOKUPS = {aten.embedding.default, aten.index.Tensor}


class SplitWeight(Tensor):
    """A read-only float32 tensor whose values are `stored` in bfloat16.

    A model takes it for float32, so it rounds no activation to match, whatever its architecture. Products with it are
    split, and lookups widen only what they find. Any other operation is given a float32 copy.
    """

    stored: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type["SplitWeight"], stored: Tensor) -> "SplitWeight":
        with torch.inference_mode(False):  # a view has to share its base's version counter, which that mode leaves out
            weight: SplitWeight = Tensor._make_wrapper_subclass(
                cls, stored.shape, stored.stride(), dtype=torch.float32, device=stored.device
            )
        weight.stored = stored
        return weight

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        match args:
            case [SplitWeight(stored=stored), *rest] if func in _VIEWS:
                return SplitWeight(func(stored, *rest))
            case [SplitWeight(stored=stored), *rest] if func in _LOOKUPS:
                return func(stored, *rest).float()
            case [SplitWeight(stored=stored)] if func is aten._to_copy.default:
                return func(stored, **{"dtype": torch.float32} | kwargs)
            case [SplitWeight(), *_] if func._schema.is_mutable:
                raise CommonweightError("This model changes its weights as it runs, and split weights are read-only.")
            case [inputs, SplitWeight(stored=stored), *rest] if func in _PRODUCTS and not kwargs:
                return _PRODUCTS[func](inputs, stored, *rest)
            case [bias_O, inputs_NI, SplitWeight(stored=stored)] if func is aten.addmm.default and not kwargs:
                return split_product(inputs_NI, stored).add_(bias_O)
        with torch.inference_mode(False):
            args, kwargs = tree_map_only(SplitWeight, lambda weight: weight.stored.float(), (args, kwargs))
        return func(*args, **kwargs)


def split_product(inputs_NI: Tensor, weight_IO: Tensor) -> Tensor:
    """Return float32 inputs times a bfloat16 weight, in float32. The terms share a product, so it is read once."""
    terms_2NI = inputs_NI.new_empty(2, *inputs_NI.shape, dtype=torch.bfloat16)
    high_NI, low_NI = terms_2NI.unbind()
    torch.sub(inputs_NI, high_NI.copy_(inputs_NI), out=low_NI)
    if has_bfloat16_cores(weight_IO.device):
        products = torch.mm(terms_2NI.flatten(0, 1), weight_IO, out_dtype=torch.float32)
    else:
        products = torch.mm(terms_2NI.flatten(0, 1).float(), weight_IO.float())
    return torch.add(*products.tensor_split(2))


def show_stored_weights(model: nn.Module) -> None:
    """Make the model's `state_dict` hold what is in memory, which can be counted, checked and written to."""

    def unwrap(_: nn.Module, state: dict[str, Tensor], *__: object) -> None:
        state.update({name: each.stored for name, each in state.items() if isinstance(each, SplitWeight)})

    model.register_state_dict_post_hook(unwrap)


def _linear(inputs: Tensor, weight_OI: Tensor, bias_O: Tensor | None = None) -> Tensor:
    outputs = split_product(inputs.reshape(-1, inputs.shape[-1]), weight_OI.T).view(*inputs.shape[:-1], len(weight_OI))
    return outputs if bias_O is None else outputs.add_(bias_O)


def _expert_products(inputs_NI: Tensor, weights_EIO: Tensor, ends_E: Tensor) -> Tensor:
    """Multiply each expert's run of rows by its weight. As in float32, the host waits to learn where the runs end."""
    runs = enumerate(pairwise([0, *ends_E.tolist()]))
    return torch.cat([split_product(inputs_NI[a:b], weights_EIO[expert]) for expert, (a, b) in runs if a < b])


_PRODUCTS: dict[object, Callable[..., Tensor]] = {
    aten.mm.default: split_product,
    aten.linear.default: _linear,  # which arrives whole only in inference mode
    aten._grouped_mm.default: _expert_products,
}

"""Half-precision matrix products as tensor cores compute them: summed in float32, and rounded once.

On a CPU that is also several times faster than PyTorch's own half-precision kernels.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_HALVES = (torch.float16, torch.bfloat16)
_PRODUCTS = {torch.nn.functional.linear, torch.addmm, torch.bmm, torch.matmul, Tensor.matmul}


class UpcastProducts(TorchFunctionMode):
    """A context manager. It leaves float32, and devices other than the CPU, as they are."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _PRODUCTS and args and not kwargs and args[0].dtype in _HALVES and args[0].is_cpu:
            return func(*(each if each is None else each.float() for each in args)).to(args[0].dtype)
        return func(*args, **kwargs or {})

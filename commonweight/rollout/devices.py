"""Where to compute, and in which precision."""

import torch

from commonweight.errors import UsageError
from commonweight.protocol.precision import Precision

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def pick_device(name: str) -> torch.device:
    """The device called `name`, set up for exact arithmetic. "auto" is CUDA, else MPS, else the CPU."""
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if name == "auto":
        name = next(kind for kind, count in counts.items() if count)
    kind, colon, index = name.partition(":")
    if kind not in counts or (colon and not (index.isascii() and index.isdigit())):
        raise UsageError(f"{name!r} is not a device; use auto, cpu, mps, cuda or cuda:N.")
    if int(index or 0) >= counts[kind]:
        raise UsageError(f"PyTorch finds no device {name!r} on this machine; use auto, or one that it has.")
    keep_arithmetic_exact()
    return torch.device(kind, int(index or 0)) if kind == "cuda" else torch.device(kind)


def keep_arithmetic_exact() -> None:
    """Turn off TF32 and half-precision sums, whose rounding a verifier would take for forgery."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False


def dtype_of(precision: Precision) -> torch.dtype:
    return _DTYPES[precision]


def compute_precision(device: torch.device, admitted: Precision) -> Precision:
    """The fastest precision that is safe on `device`.

    A run admits bfloat16 because its model overflows in float16, so a GPU that lacks bfloat16 goes up to float32.
    """
    if device.type == "cpu":
        return "float32"
    if admitted == "bfloat16" and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return "float32"
    return admitted


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an exception type for it; the CPU's and MPS's allocators raise a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in ("out of memory", "allocate memory"))
    )

"""Where to compute, and in which precision, and in how much memory."""

import ctypes
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from commonweight.errors import UsageError
from commonweight.protocol.precision import Precision

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_SIGNS_OF_NO_MEMORY = ("out of memory", "allocate memory", "bad_alloc", "could not create a primitive")
_UNCOUNTED_BYTES = 64 << 20  # code that is read in later, and stacks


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


class MemoryCap:
    """Makes an allocation beyond the cap fail, which an engine can recover from, as it can't from being killed."""

    def __init__(self, device: torch.device, max_bytes: int | None) -> None:
        self._max_bytes = max_bytes if device.type == "cpu" and sys.platform == "linux" else None
        self._max_data_bytes = 0
        self.gpu_bytes = None
        if device.type == "cuda":
            total = torch.cuda.get_device_properties(device).total_memory
            self.gpu_bytes = min(total, max_bytes or total)
            if max_bytes:
                torch.cuda.set_per_process_memory_fraction(self.gpu_bytes / total, device)
        elif device.type == "mps" and max_bytes:
            torch.mps.set_per_process_memory_fraction(min(max_bytes / torch.mps.recommended_max_memory(), 1.0))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Linux limits the memory that a process has asked for, which is a steady amount more than it has touched."""
        if not self._max_bytes:
            yield
            return
        if not self._max_data_bytes:
            used = psutil.Process().memory_info()
            self._max_data_bytes = max(used.data + self._max_bytes - used.rss - _UNCOUNTED_BYTES, 1)
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        limit = self._max_data_bytes if soft == resource.RLIM_INFINITY else min(self._max_data_bytes, soft)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))

    def release(self) -> None:
        """glibc keeps what was freed, which would leave no room to load the next policy."""
        if self._max_bytes:
            getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an exception type for it; the CPU's and MPS's allocators raise a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS_OF_NO_MEMORY)
    )

"""The precisions that a node may compute in. Rounding is a forger's only room, so a run names the lowest."""

from typing import Literal, get_args

Precision = Literal["bfloat16", "float16", "float32"]  # from coarsest to finest

# How a model gets float32's results: "split" takes 16-bit weights and tensor cores, and "auto" does so on a GPU.
Arithmetic = Literal["auto", "float32", "split"]


def admits(lowest: Precision, precision: Precision) -> bool:
    """Return whether `precision` is at least as fine as `lowest`."""
    return get_args(Precision).index(precision) >= get_args(Precision).index(lowest)

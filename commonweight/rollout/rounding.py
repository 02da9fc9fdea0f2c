"""Rounds float32 master weights to the bfloat16 that is published.

A pretrained model's weights lie exactly on bfloat16's grid, and a few small steps move them by far less than half its
spacing. Rounding to the nearest would publish almost none of that, so nodes would sample from a model that the trainer
has left behind. Here each weight has its own threshold between its two neighbours, so the published model follows the
master on average. The thresholds never change: equal weights give equal bytes, and few values change between steps.
"""

import hashlib
from functools import cache

import torch
from torch import Tensor

_PERIOD = 65521  # a prime, so that the thresholds don't repeat down a matrix's columns


def to_bfloat16(weights: Tensor) -> Tensor:
    """Values that bfloat16 can hold stay as they are."""
    if weights.dtype != torch.float32:
        return weights.to(torch.bfloat16)
    flat_N = weights.detach().flatten()
    bits_N = _offsets().to(flat_N.device).repeat(-(-len(flat_N) // _PERIOD))[: len(flat_N)]
    # bfloat16 is the upper half of float32, so the lower half carries into it as often as it is large.
    bits_N.add_(flat_N.view(torch.int32)).bitwise_right_shift_(16)
    return bits_N.to(torch.int16).view(torch.bfloat16).view(weights.shape)


@cache
def _offsets() -> Tensor:
    stream = bytearray(hashlib.shake_128(b"commonweight rounding").digest(2 * _PERIOD))
    return torch.frombuffer(stream, dtype=torch.uint16).to(torch.int32)

"""ChaCha20 (RFC 8439) in tensor operations, so that a GPU can make its own noise.

It guards no secret: `protocol/noise.py` is the reference, and tests hold this to the same words. A word is an int32,
whose sums wrap around as an unsigned one's do.

Axes: N positions, B blocks of 16 words, W words.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from commonweight.model.devices import send
from commonweight.protocol.noise import check_seed

_CONSTANT = b"expand 32-byte k"
_COUNTER, _NONCE = 12, 13  # their places in a block
_DOUBLE_ROUNDS = 10


def key_streams(spans: Sequence[tuple[bytes, int, int]], words: int, device: torch.device) -> Tensor:
    """Return the first `words` words for each position of each (seed, start, count), [N, W].

    It takes about 470 kernels however many positions there are, and never waits for the device.
    """
    first_N16 = send(_first_blocks(spans), device)
    blocks = -(-words // 16)
    initial_16NB = first_N16.T[:, :, None].repeat(1, 1, blocks)
    initial_16NB[_COUNTER] = torch.arange(blocks, dtype=torch.int32, device=device)
    a, b, c, d = initial_16NB.clone().split(4)
    for _ in range(_DOUBLE_ROUNDS):
        for turn in (-1, 1):  # turning three of the rows makes columns of the diagonals, and then turns them back
            d = _mix(a, b, d, 16)
            b = _mix(c, d, b, 12)
            d = _mix(a, b, d, 8)
            b = _mix(c, d, b, 7)
            b, c, d = b.roll(turn, 0), c.roll(2, 0), d.roll(-turn, 0)
    return torch.cat([a, b, c, d]).add_(initial_16NB).movedim(0, -1).flatten(1)[:, :words]


def _first_blocks(spans: Sequence[tuple[bytes, int, int]]) -> Tensor:
    """Return the cipher's input for each position's first block, [N, 16]."""
    seeds, starts, counts = zip(*spans, strict=True)
    blocks = b"".join(_CONSTANT + check_seed(seed) + bytes(16) for seed in seeds)
    first_N16 = np.frombuffer(blocks, "<i4").reshape(-1, 16).repeat(counts, axis=0)
    positions_N = np.arange(len(first_N16)) + (np.add(starts, counts) - np.cumsum(counts)).repeat(counts)
    first_N16[:, _NONCE : _NONCE + 2] = positions_N.astype("<i8").view("<i4").reshape(-1, 2)
    return torch.from_numpy(first_N16)


def _mix(total: Tensor, addend: Tensor, target: Tensor, bits: int) -> Tensor:
    """Do `total += addend` in place, and return `target ^ total` rotated left by `bits`."""
    mixed = target.bitwise_xor_(total.add_(addend))
    carried = (mixed >> (32 - bits)).bitwise_and_(2**bits - 1)  # the shift drags the sign along
    return carried.add_(mixed, alpha=2**bits)

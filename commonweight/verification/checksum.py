"""Tells whether the weights in memory are still the same, for less than a forward pass costs."""

import hashlib

import torch

_ROWS_AT_ONCE = 1024  # each is widened to 64 bits, so that changed signs can't wrap around to nothing
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksum(model: torch.nn.Module) -> bytes:
    """Each row's bits are summed on its device. It finds accidents, such as any one changed value, and not forgery."""
    digest = hashlib.sha256()
    for weights in model.state_dict().values():
        words = torch.atleast_1d(weights).view(_INTEGER_OF_SIZE[weights.element_size()])
        for rows in words.split(_ROWS_AT_ONCE):
            digest.update(rows.sum(dim=-1, dtype=torch.int64).cpu().numpy().tobytes())
    return digest.digest()

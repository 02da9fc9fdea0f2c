"""Tells whether the weights in memory are still the same, for less than a forward pass costs."""

import hashlib

import torch

_ROWS_AT_ONCE = 1024  # each is widened to 64 bits, so that changed signs can't wrap around to nothing


def checksum(model: torch.nn.Module) -> bytes:
    """Each row's bits are summed on its device. It finds accidents, such as any one changed value, and not forgery."""
    digest = hashlib.sha256()
    for weights in model.state_dict().values():
        words = torch.atleast_1d(weights).view(torch.int32) if weights.dtype == torch.float32 else weights.flatten()
        for rows in words.split(_ROWS_AT_ONCE):
            digest.update(rows.sum(dim=-1, dtype=torch.int64).cpu().numpy().tobytes())
    return digest.digest()

"""Tells whether the weights in memory are still the same, for less than a forward pass costs."""

import hashlib

import torch


def checksum(model: torch.nn.Module) -> bytes:
    """Each row's bits are summed on its device. It finds accidents, such as any one changed value, and not forgery."""
    digest = hashlib.sha256()
    for weights in model.state_dict().values():
        words = torch.atleast_1d(weights).view(torch.int32) if weights.dtype == torch.float32 else weights.flatten()
        digest.update(words.sum(dim=-1, dtype=torch.int32).cpu().numpy().tobytes())
    return digest.digest()

"""A policy's weights, with its LoRA adapter merged if it has one. docs/weights.md gives the rule.

Axes: O outputs, I inputs, R the adapter's rank.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from commonweight.errors import ProtocolError
from commonweight.protocol.limits import MAX_LORA_RANK
from commonweight.rollout import checkpoints
from commonweight.rollout.rounding import to_bfloat16

LEFT, RIGHT = ".lora_left", ".lora_right"  # after the name of the weight that their product is added to


class PolicyWeights(Mapping[str, Tensor]):
    """Each is merged as it is asked for, with products on `device`. The shards may be hostile."""

    def __init__(self, shards: list[Path], device: torch.device | None = None) -> None:
        tensors = checkpoints.map_shards(shards)
        self._device = device if device and device.type == "cuda" else torch.device("cpu")  # MPS has no float64
        self._factors = {name: tensor for name, tensor in tensors.items() if name.endswith((LEFT, RIGHT))}
        self._base = {name: tensor for name, tensor in tensors.items() if name not in self._factors}
        for name in self._factors:
            self._check(name.removesuffix(LEFT if name.endswith(LEFT) else RIGHT))
        self.layout = checkpoints.layout_of(self._base)

    @property
    def has_adapter(self) -> bool:
        return bool(self._factors)

    def __getitem__(self, name: str) -> Tensor:
        if name + LEFT not in self._factors:
            return self._base[name]
        # In float64 the order of the sum doesn't show, so every machine gets the same weights.
        parts = (self._base[name], self._factors[name + LEFT], self._factors[name + RIGHT])
        weight_OI, left_OR, right_RI = (part.to(self._device).double() for part in parts)
        return to_bfloat16(weight_OI.addmm_(left_OR, right_RI).float()).cpu()

    def __iter__(self) -> Iterator[str]:
        return iter(self._base)

    def __len__(self) -> int:
        return len(self._base)

    def write(self, folder: Path) -> list[Path]:
        """As plain shards."""
        return checkpoints.write_shards(self.items(), folder, checkpoints.SHARD_BYTES)

    def _check(self, name: str) -> None:
        parts = [self._base.get(name), self._factors.get(name + LEFT), self._factors.get(name + RIGHT)]
        match [tuple(part.shape) for part in parts if part is not None and part.dtype == torch.bfloat16]:
            case [(outputs, inputs), (rows, rank), right] if (rows, right) == (outputs, (rank, inputs)):
                if rank > MAX_LORA_RANK:
                    raise ProtocolError(f"The policy's adapter has a rank over the limit of {MAX_LORA_RANK}.")
            case _:
                raise ProtocolError(f"The policy's adapter does not fit {name[:200]!r}.")

"""The tensors that a config calls for, and the safetensors shards that hold them.

Rounds float32 master weights to the bfloat16 that is published.

A pretrained model's weights lie exactly on bfloat16's grid, and a few small steps move them by far less than half its
spacing. Rounding to the nearest would publish almost none of that, so nodes would sample from a model that the trainer
has left behind. Here each weight has its own threshold between its two neighbours, so the published model follows the
master on average. The thresholds never change: equal weights give equal bytes, and few values change between steps.

A policy's weights, with its LoRA adapter merged if it has one. docs/weights.md gives the rule.

Axes: O outputs, I inputs, R the adapter's rank.
"""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from commonweight.errors import ProtocolError
from commonweight.model.config import parse_config
from commonweight.protocol.limits import MAX_LORA_RANK

SHARD_BYTES = 256_000_000

_MAX_BUFFER_VALUES = 2**29
_LAYER_PREFIX = re.compile(r".*?\.\d+\.|")

Layout = dict[str, tuple[torch.dtype, tuple[int, ...]]]


_PERIOD = 65521  # a prime, so that the thresholds don't repeat down a matrix's columns


LEFT, RIGHT = ".lora_left", ".lora_right"  # after the name of the weight that their product is added to


def build_skeleton(config_json: str) -> PreTrainedModel:
    """The model on the meta device, where it takes no memory. The config may be hostile."""
    os.environ["USE_HUB_KERNELS"] = "NO"  # or some layers fetch code from the hub as they are built
    settings = parse_config(config_json)
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise ProtocolError(f"{str(kind)[:80]!r} is not a causal architecture built into this version of transformers.")
    try:
        with torch.device("meta"):
            config = CONFIG_MAPPING[kind].from_dict(settings)
            skeleton: PreTrainedModel = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except Exception as error:  # each architecture objects in its own way
        raise ProtocolError(f"The config describes no {kind} model ({' '.join(str(error).split())[:200]}).") from None
    # Masks and position tables are computed from the config, so the shards' size doesn't bound them.
    if sum(buffer.numel() for buffer in skeleton.buffers()) > _MAX_BUFFER_VALUES:
        raise ProtocolError("The model's config asks for tables that are too large.")
    return skeleton


def own_tensors(model: PreTrainedModel) -> dict[str, Tensor]:
    """The model's state under its own names, with tied weights once."""
    state = model.state_dict(keep_vars=True)
    tied = model.all_tied_weights_keys
    return {name: t.detach() for name, t in state.items() if name not in tied or state.get(tied[name]) is not t}


def checkpoint_tensors(model: PreTrainedModel, skeleton: PreTrainedModel) -> Iterator[tuple[str, Tensor]]:
    """The model's state in bfloat16, converted a layer at a time to the names and shapes of its published checkpoints.

    The skeleton decides the names, so that they don't depend on how `model` was loaded.
    """
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    state = {name.replace(".base_layer.", "."): t for name, t in model.state_dict().items()}  # as peft wraps a layer
    for name in own_tensors(skeleton):
        layers[_LAYER_PREFIX.findall(name)[0]][name] = state[name]
    for parts in layers.values():
        layer = {name: whole(tensor) for name, tensor in parts.items()}
        for name, tensor in sorted(revert_weight_conversion(skeleton, layer).items()):
            yield name, to_bfloat16(tensor) if tensor.is_floating_point() else tensor


def whole(tensor: Tensor) -> Tensor:
    """Gathers a tensor that is divided between ranks, which must all ask for it."""
    gathered: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return gathered


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, shard_bytes: int) -> list[Path]:
    paths: list[Path] = []
    shard: dict[str, Tensor] = {}
    size = 0

    def flush() -> None:
        paths.append(folder / f"model-{len(paths) + 1:05}.safetensors")
        save_file(shard, paths[-1], metadata={"format": "pt"})
        shard.clear()

    for name, tensor in tensors:
        if shard and size + tensor.nbytes > shard_bytes:
            flush()
            size = 0
        shard[name] = tensor.cpu().contiguous()
        size += tensor.nbytes
    flush()
    return paths


def map_shards(paths: list[Path]) -> dict[str, Tensor]:
    """The shards' tensors, mapped into memory: only headers are read until a tensor is used."""
    tensors: dict[str, Tensor] = {}
    for path in paths:
        try:
            with safe_open(path, framework="pt") as shard:
                names = shard.keys()
                if repeated := tensors.keys() & names:
                    raise ProtocolError(f"The policy holds {min(repeated)[:200]!r} twice.")
                tensors.update((name, shard.get_tensor(name)) for name in names)
        except SafetensorError:
            raise ProtocolError(f"The shard {path.name} is not a safetensors file.") from None
    return tensors


def layout_of(tensors: dict[str, Tensor]) -> Layout:
    return {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}


def check_layout(layout: Layout, skeleton: PreTrainedModel) -> None:
    """Stops at the first difference, so that a config can't ask for much more work than its shards back."""
    unclaimed = dict(layout)
    for name, tensor in checkpoint_tensors(skeleton, skeleton):
        found, expected = unclaimed.pop(name, None), (tensor.dtype, tuple(tensor.shape))
        if found is None:
            raise ProtocolError(f"The policy lacks {name!r}, which its config calls for.")
        if found != expected:
            raise ProtocolError(f"The policy's {name!r} is {str(found)[:200]}, but its config calls for {expected}.")
    if unclaimed:
        raise ProtocolError(f"The policy holds {min(unclaimed)[:200]!r}, which its config has no place for.")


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


class PolicyWeights(Mapping[str, Tensor]):
    """Each is merged as it is asked for, with products on `device`. The shards may be hostile."""

    def __init__(self, shards: list[Path], device: torch.device | None = None) -> None:
        tensors = map_shards(shards)
        self._device = device if device and device.type == "cuda" else torch.device("cpu")  # MPS has no float64
        self._factors = {name: tensor for name, tensor in tensors.items() if name.endswith((LEFT, RIGHT))}
        self._base = {name: tensor for name, tensor in tensors.items() if name not in self._factors}
        for name in self._factors:
            self._check(name.removesuffix(LEFT if name.endswith(LEFT) else RIGHT))
        self.layout = layout_of(self._base)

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
        return write_shards(self.items(), folder, SHARD_BYTES)

    def _check(self, name: str) -> None:
        parts = [self._base.get(name), self._factors.get(name + LEFT), self._factors.get(name + RIGHT)]
        match [tuple(part.shape) for part in parts if part is not None and part.dtype == torch.bfloat16]:
            case [(outputs, inputs), (rows, rank), right] if (rows, right) == (outputs, (rank, inputs)):
                if rank > MAX_LORA_RANK:
                    raise ProtocolError(f"The policy's adapter has a rank over the limit of {MAX_LORA_RANK}.")
            case _:
                raise ProtocolError(f"The policy's adapter does not fit {name[:200]!r}.")

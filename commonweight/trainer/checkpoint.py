"""Master weights and AdamW's moments, as whole tensors named by parameter, beside an index of their checksums."""

import hashlib
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from commonweight.errors import CommonweightError, DamageError

FORMAT = 1

_INDEX = "trainer.json"
_WEIGHTS = "weights"
_OPTIMIZER_PARTS = ("step", "exp_avg", "exp_avg_sq")


class _Versioned(msgspec.Struct):
    format: int


class _Index(_Versioned):
    sha256: dict[str, str]


def save_checkpoint(folder: Path, model: nn.Module, optimizer: Optimizer) -> None:
    states = {name: optimizer.state[weight] for name, weight in model.named_parameters() if weight in optimizer.state}
    parts = {part: {name: state[part] for name, state in states.items()} for part in _OPTIMIZER_PARTS}
    parts[_WEIGHTS] = _weights(model)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for part, tensors in parts.items():
            save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, _path(folder, part))
        index = _Index(FORMAT, {part: _sha256(_path(folder, part)) for part in parts})
        (folder / _INDEX).write_bytes(msgspec.json.encode(index))
    except (OSError, SafetensorError) as error:
        raise CommonweightError(f"Can't write a checkpoint to {folder} ({error}); check that disk's space.") from None


@torch.no_grad()
def load_checkpoint(folder: Path, model: nn.Module, optimizer: Optimizer) -> None:
    """Nothing changes unless the whole checkpoint is sound. The optimizer keeps its own hyperparameters."""
    _check_files(folder)
    weights = _weights(model)
    with safe_open(_path(folder, _WEIGHTS), "pt") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118 (not a dict)
        if shapes != {name: list(weight.shape) for name, weight in weights.items()}:
            raise CommonweightError(f"The checkpoint in {folder} is of another model; resume with the run's own.")
        for name, weight in weights.items():
            weight.copy_(file.get_tensor(name))
    optimizer.state.clear()
    for part in _OPTIMIZER_PARTS:
        with safe_open(_path(folder, part), "pt") as file:
            for name in file.keys():  # noqa: SIM118
                # Copied, since the file is mapped and may be pruned while we run.
                optimizer.state[weights[name]][part] = file.get_tensor(name).to(weights[name].device, copy=True)


def _check_files(folder: Path) -> None:
    def damaged(why: str) -> DamageError:
        return DamageError(f"The checkpoint in {folder} is damaged ({why}).")

    try:
        text = (folder / _INDEX).read_bytes()
        if (found := msgspec.json.decode(text, type=_Versioned).format) > FORMAT:
            raise CommonweightError(
                f"The checkpoint in {folder} has format {found}, newer than our {FORMAT}; upgrade Commonweight."
            )
        index = msgspec.json.decode(text, type=_Index)
        for part in (_WEIGHTS, *_OPTIMIZER_PARTS):
            if _sha256(path := _path(folder, part)) != index.sha256.get(part):
                raise damaged(f"{path.name} fails its checksum")
    except FileNotFoundError as error:
        raise damaged(str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise damaged(f"{_INDEX} is malformed") from None


def _weights(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers, with a tied one under its first name only."""
    persistent = model.state_dict().keys()
    return {name: tensor for name, tensor in (*model.named_parameters(), *model.named_buffers()) if name in persistent}


def _path(folder: Path, part: str) -> Path:
    return folder / f"{part}.safetensors"


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

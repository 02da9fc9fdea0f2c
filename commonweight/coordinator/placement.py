"""Works out which part of a run lies on which device, and the memory of its weights and optimizer."""

import math
from pathlib import Path

from msgspec import Struct
from safetensors import safe_open

from commonweight.coordinator.config import RunConfig, full_name

_TRAINED_BYTES = 16  # a float32 weight, its gradient and two moments
_FLOAT32_BYTES = 4
_HALF_BYTES = 2


class Placed(Struct, frozen=True):
    """A part on its device. `memory_bytes` leaves out activations, and is None for a judge that isn't on disk."""

    device: str
    part: str
    memory_bytes: int | None


def trainer_bytes(config: RunConfig, parameters: int, adapter_parameters: int) -> int:
    """Return a rank's memory, without what it gathers for a pass: the embeddings, the head and a layer at a time.

    The reference model, which `kl_weight` calls for, is whole on every rank.
    """
    train = config.train
    is_narrow = train.precision == "bfloat16" or (train.precision == "auto" and train.device.startswith("cuda"))
    frozen = parameters * (_HALF_BYTES if is_narrow else _FLOAT32_BYTES)
    divided = frozen + _TRAINED_BYTES * adapter_parameters if train.lora else _TRAINED_BYTES * parameters
    ranks = len(config.trainer_devices) * config.devices.trainer_machines
    return divided // ranks + (_FLOAT32_BYTES * parameters if train.kl_weight else 0)


def placement(config: RunConfig, parameters: int, adapter_parameters: int = 0) -> list[Placed]:
    """Return the parts on the run's own machine, by device."""
    trainers, verifiers = config.trainer_devices, config.verifier_devices
    placed = [
        Placed(
            full_name(device),
            _numbered("trainer", rank, trainers),
            trainer_bytes(config, parameters, adapter_parameters),
        )
        for rank, device in enumerate(trainers)
    ]
    for number, device in enumerate(verifiers):
        # The last one calibrates, with a second copy in the precision that nodes use.
        calibrates = number == len(verifiers) - 1 and config.verification.precision != "float32"
        size = parameters * (_FLOAT32_BYTES + _HALF_BYTES * calibrates)
        placed.append(Placed(full_name(device), _numbered("verifier", number, verifiers), size))
    for judge in (judge for environment in config.environment for judge in environment.judge if not judge.url):
        size = _judge_parameters(judge.model) * (_HALF_BYTES if judge.device.startswith("cuda") else _FLOAT32_BYTES)
        placed.append(Placed(full_name(judge.device), f"judge {Path(judge.model).name}", size or None))
    return sorted(placed, key=lambda each: (len(each.device), each.device))


def parameters_in(shards: list[Path]) -> int:
    count = 0
    for path in shards:
        with safe_open(path, framework="numpy") as shard:
            names = shard.keys()
            count += sum(math.prod(shard.get_slice(name).get_shape()) for name in names)
    return count


def _judge_parameters(model: str) -> int:
    from huggingface_hub import try_to_load_from_cache

    config = Path(model, "config.json") if Path(model).is_dir() else try_to_load_from_cache(model, "config.json")
    return parameters_in(list(Path(config).parent.glob("*.safetensors"))) if isinstance(config, str | Path) else 0


def _numbered(part: str, number: int, devices: list[str]) -> str:
    return f"{part} {number + 1}" if devices[1:] else part

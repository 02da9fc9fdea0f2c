"""Works out which part of a run lies on which device, and how they share its memory."""

import math
from itertools import cycle, islice
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace
from safetensors import safe_open

from commonweight.coordinator.config import OnDevice, RunConfig, full_name
from commonweight.errors import UsageError
from commonweight.model.worker import Gpu, find_gpus
from commonweight.runtime.terminal import human_bytes

_TRAINED_BYTES = 16  # a float32 weight, its gradient and two moments
_FLOAT32_BYTES = 4
_HALF_BYTES = 2
# What local nodes may take of the memory that the weights on their GPU leave.
_NODES_SHARE_BESIDE_OTHERS = 0.25  # the rest is for the trainer's activations and the verifier's cache
_NODES_SHARE_ALONE = 0.8


class Placed(Struct, frozen=True):
    """A part on its device. `memory_bytes` leaves out activations, and is None for a judge that isn't on disk."""

    device: str
    part: str
    memory_bytes: int | None


async def gpus_for(config: RunConfig) -> list[Gpu]:
    """Return this machine's GPUs, or none if the run would not use them."""
    named = {*config.trainer_devices, *config.verifier_devices, *config.node_devices}
    return [] if named <= {"cpu"} else await find_gpus()


def on_gpus(config: RunConfig, gpus: list[Gpu]) -> RunConfig:
    """Return the config with each "auto" device as the GPU that it comes to, if there is one."""

    def found(part: OnDevice) -> OnDevice:
        return replace(part, device=gpus[0].device) if gpus and part.device == "auto" else part

    environments = [replace(each, judge=[*map(found, each.judge)]) for each in config.environment]
    return replace(config, train=found(config.train), verification=found(config.verification), environment=environments)


def trainer_bytes(config: RunConfig, parameters: int, adapter_parameters: int) -> int:
    """Return a rank's memory, without what it gathers for a pass: the embeddings, the head and a layer at a time."""
    train, ranks = config.train, len(config.trainer_devices) * config.devices.trainer_machines
    if train.lora:
        is_narrow = train.precision == "bfloat16" or (train.precision == "auto" and train.device.startswith("cuda"))
        width = _HALF_BYTES if is_narrow else _FLOAT32_BYTES
        reference = width * adapter_parameters if train.kl_weight else 0
        return (width * parameters + _TRAINED_BYTES * adapter_parameters) // ranks + reference
    reference_width = (_HALF_BYTES if ranks > 1 else _FLOAT32_BYTES) if train.kl_weight else 0
    return (_TRAINED_BYTES + reference_width) * parameters // ranks


def weights_bytes(device: str, parameters: int) -> int:
    """Return the memory of a verifier's, a node's or a judge's weights."""
    return parameters * (_HALF_BYTES if device.startswith("cuda") else _FLOAT32_BYTES)


def placement(config: RunConfig, parameters: int, adapter_parameters: int = 0) -> list[Placed]:
    """Return the parts on the run's own machine, by device, with a local node for each of `devices.nodes`."""
    nodes = config.devices.nodes
    placed = _besides_nodes(config, parameters, adapter_parameters) + [
        Placed(full_name(device), _numbered("node", number, nodes), weights_bytes(device, parameters))
        for number, device in enumerate(nodes)
    ]
    return sorted(placed, key=lambda each: (len(each.device), each.device))


async def place_local_nodes(config: RunConfig, count: int) -> list[tuple[str, int | None]]:
    """Return `share_gpus` for this machine. The run's model must have been downloaded."""
    gpus = await gpus_for(config) if count else []
    return share_gpus(config, count, parameters_on_disk(config.model) if gpus else 0, gpus)


def share_gpus(config: RunConfig, count: int, parameters: int, gpus: list[Gpu]) -> list[tuple[str, int | None]]:
    """Return the device of each of `count` local nodes, and a cap on its engine's memory if it shares a GPU.

    An engine takes all the memory that it is left, and the trainer's optimizer and activations come only later.
    """
    config, totals = on_gpus(config, gpus), {gpu.device: gpu.memory_bytes for gpu in gpus}
    devices = [full_name(device) for device in islice(cycle(config.node_devices), count)]
    parts = _besides_nodes(config, parameters, 0)

    def cap(device: str) -> int | None:
        others, nodes = [each for each in parts if each.device == device], devices.count(device)
        if device not in totals or (nodes == 1 and not others):
            return None
        own = weights_bytes(device, parameters)
        needed = nodes * own + sum(each.memory_bytes or 0 for each in others)
        if needed >= totals[device]:
            raise UsageError(
                f"With its local nodes {device} would hold {human_bytes(needed)}, and it has "
                f"{human_bytes(totals[device])}; start fewer, or give them other GPUs in `devices.nodes`."
            )
        share = _NODES_SHARE_BESIDE_OTHERS if others else _NODES_SHARE_ALONE
        return own + int(share * (totals[device] - needed) / nodes)

    return [(device, cap(device)) for device in devices]


def parameters_in(shards: list[Path]) -> int:
    count = 0
    for path in shards:
        with safe_open(path, framework="numpy") as shard:
            names = shard.keys()
            count += sum(math.prod(shard.get_slice(name).get_shape()) for name in names)
    return count


def parameters_on_disk(model: str) -> int:
    """Count the weights in the files that transformers loads, or return 0 if the model is not on disk."""
    from huggingface_hub import try_to_load_from_cache

    config = Path(model, "config.json") if Path(model).is_dir() else try_to_load_from_cache(model, "config.json")
    if not isinstance(config, str | Path):
        return 0
    folder = Path(config).parent
    pickled_bytes = sum(path.stat().st_size for path in folder.glob("pytorch_model*.bin"))
    return parameters_in(list(folder.glob("model*.safetensors"))) or pickled_bytes // _HALF_BYTES


def _besides_nodes(config: RunConfig, parameters: int, adapter_parameters: int) -> list[Placed]:
    """Return the trainer's ranks, each verifier's share of each of its devices, and the local judges."""
    ranks, verifiers = config.trainer_devices, config.verifier_devices
    size = trainer_bytes(config, parameters, adapter_parameters)
    placed = [Placed(full_name(device), _numbered("trainer", rank, ranks), size) for rank, device in enumerate(ranks)]
    for number, entry in enumerate(verifiers):
        name, devices = _numbered("verifier", number, verifiers), entry.split(",")
        placed += [Placed(full_name(each), name, weights_bytes(each, parameters) // len(devices)) for each in devices]
    for judge in (judge for environment in config.environment for judge in environment.judge if not judge.url):
        size = weights_bytes(judge.device, parameters_on_disk(judge.model))
        placed.append(Placed(full_name(judge.device), f"judge {Path(judge.model).name}", size or None))
    return placed


def _numbered(part: str, number: int, devices: list[str]) -> str:
    return f"{part} {number + 1}" if devices[1:] else part

"""Chooses the processes that a trainer runs in. Importing this does not import torch."""

from collections.abc import Sequence

from msgspec.structs import replace

from commonweight.errors import UsageError
from commonweight.runtime.workers import Worker
from commonweight.trainer.config import TrainConfig

_TRAINER = "commonweight.trainer.trainer:Trainer"


def trainer_worker(model: str, config: TrainConfig, seed: int, devices: Sequence[str] = ()) -> Worker:
    """With no `devices`, the trainer runs on `config.device`."""
    if len(devices) > 1:
        raise UsageError("The trainer runs on one device; name only one.")
    return Worker("trainer", _TRAINER, model, replace(config, device=devices[0]) if devices else config, seed)

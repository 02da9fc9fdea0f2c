"""Rows made by one of reasoning-gym's tasks."""

import difflib
import json
from collections.abc import Iterator
from typing import Any

from commonweight.environments.rows import Row
from commonweight.environments.source_config import SourceConfig
from commonweight.errors import UsageError, missing_extra
from commonweight.runtime.terminal import Progress

_DEFAULT_SIZE = 1_000
_HELD_OUT_SEED = 1 << 31  # problem i is drawn from seed + i, so a seed next to the training one would repeat its rows
_SYSTEM = "Put your final answer, and nothing else, between <answer> and </answer>."


def import_tasks() -> Any:
    try:
        from reasoning_gym import factory
    except ImportError:
        raise missing_extra("A generated task", "reasoning-gym") from None
    return factory


def open_task(name: str, settings: dict[str, Any]) -> Any:
    factory = import_tasks()
    if name not in factory.DATASETS:
        nearest = difflib.get_close_matches(name, factory.DATASETS, n=1, cutoff=0)[0]
        raise UsageError(f"reasoning-gym has no task {name!r}; the nearest is {nearest!r}.")
    try:
        return factory.create_dataset(name, **{"size": _DEFAULT_SIZE, "seed": 0} | settings)
    except Exception as error:  # each task checks its settings in its own way
        known = ", ".join(factory.DATASETS[name][1].__dataclass_fields__)
        raise UsageError(f"The task {name} refuses `generator` ({error}); its settings are {known}.") from None


def generate_rows(name: str, config: SourceConfig, held_out: bool) -> Iterator[Row]:
    task = open_task(name, config.generator)
    if held_out:
        task = open_task(name, config.generator | {"seed": task.seed + _HELD_OUT_SEED, "size": config.eval_rows})
    progress = Progress(f"generating {name}", len(task))
    for index in range(len(task)):
        place = f"{name}{' (held out)' if held_out else ''}, problem {index + 1}"
        try:
            fields = json.loads(json.dumps(task[index], default=_plain))
        except Exception as error:
            raise UsageError(f"{place} could not be generated ({error}); change `generator`.") from None
        yield Row(fields | {"system": _SYSTEM} if config.system is None else fields, place)
        progress.advance()


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)

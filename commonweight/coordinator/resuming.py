"""What may change when a run resumes. Everything may, but for the model, its adapter's shape and its tokenizer."""

import os
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import msgspec

from commonweight.coordinator.config import RunConfig
from commonweight.environments.chat import Chat
from commonweight.errors import UsageError
from commonweight.ledger.reader import LEDGER_NAME
from commonweight.ledger.receipts import RECEIPTS_NAME
from commonweight.ledger.records import Launch
from commonweight.ledger.writer import Ledger
from commonweight.protocol.messages import Manifest


def has_begun(config: RunConfig, folder: Path) -> bool:
    """Whether the folder holds a run with weights. Raises `UsageError` if `config` can't go on with it."""
    if (folder / RECEIPTS_NAME).exists():
        raise UsageError(f"{folder} is a node's home; choose another --dir.")
    if not (folder / LEDGER_NAME).exists():
        return False
    with closing(Ledger(folder)) as ledger:
        launched = ledger.last_record(Launch)
        if not (launched and ledger.last_message(Manifest)):
            return False
    model = launched.config["model"]
    moved = os.path.isabs(model) and os.path.isabs(config.model) and not os.path.exists(model)
    if config.model != model and not moved:
        raise UsageError(f"This run trains {model}, not {config.model}; restore `model`, or start in another --dir.")
    if launched.config["train"].get("lora") != config.as_plain_data()["train"]["lora"]:
        raise UsageError("[train.lora] is not as it was when this run began; restore it, or start in another --dir.")
    return True


def check_tokenizer(config: RunConfig, kept: Chat) -> None:
    """A hub's model may be revised by its makers, and the run then goes on with the tokenizer that it kept."""
    if os.path.isabs(config.model) and not kept.is_same_as(Chat.load(config.model)):
        raise UsageError(
            f"The tokenizer or chat template in {config.model} is not the one that this run began with; "
            "copy the run's `tokenizer` folder over it, or start in another --dir."
        )


def changed_settings(config: RunConfig, earlier: Launch | None) -> list[str]:
    now = msgspec.json.decode(msgspec.json.encode(config.as_plain_data()))
    return list(_differences(earlier.config, now, ())) if earlier else []


def _differences(old: object, new: object, place: tuple[object, ...]) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in (key for key in new if key in old):  # one that an earlier release lacked is no change
            yield from _differences(old[key], new[key], (*place, key))
    elif place == ("environment",) and isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        yield from _differences(dict(enumerate(old)), dict(enumerate(new)), place)
    elif old != new:
        yield ".".join(map(str, place))

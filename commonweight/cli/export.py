"""`export`."""

import logging
from argparse import Namespace
from pathlib import Path

from commonweight.cli.model_card import model_card
from commonweight.coordinator.folder import RunFolder
from commonweight.errors import UsageError
from commonweight.ledger.reader import read_ledger
from commonweight.protocol.messages import LORA, Manifest
from commonweight.weights.history import export_policy
from commonweight.weights.store import Store

log = logging.getLogger(__name__)


def export(options: Namespace) -> None:
    with read_ledger(options.run) as ledger:
        latest = ledger.last_message(Manifest)
        if latest is None:
            raise UsageError(f"The run in {options.run} has published no weights yet; let it start first.")
        policy = latest if options.step is None else ledger.policy_at(options.step)
        if policy is None:
            raise UsageError(f"The run has no step {options.step}; choose one from 0 to {latest.message.step}.")
        card = model_card(ledger, policy)
    tokenizer, merge = RunFolder(options.run).tokenizer, _merge if policy.message.kind == LORA else None
    export_policy(policy.message, Store(options.run), tokenizer, options.folder, card, merge)
    log.info("Wrote the model of step %d to %s", policy.message.step, options.folder)


def _merge(shards: list[Path], folder: Path) -> list[Path]:
    from commonweight.model.shards import PolicyWeights

    return PolicyWeights(shards).write(folder)

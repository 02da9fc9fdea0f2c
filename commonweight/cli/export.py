"""`export`."""

import logging
from argparse import Namespace

from commonweight.coordinator.folder import RunFolder
from commonweight.errors import UsageError
from commonweight.ledger.reader import read_ledger
from commonweight.protocol.messages import Manifest
from commonweight.weights.export import export_policy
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
    export_policy(policy.message, Store(options.run), RunFolder(options.run).tokenizer, options.folder)
    log.info("Wrote the model of step %d to %s", policy.message.step, options.folder)

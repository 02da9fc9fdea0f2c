"""Begins or resumes a run. What the user may have got wrong is checked before anything is written.

A resume may change every setting but the model, its adapter's shape and its tokenizer.
"""

import logging
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, closing
from pathlib import Path

import msgspec

from commonweight.coordinator.config import RunConfig
from commonweight.coordinator.folder import RunFolder, RunIdentity, open_identity
from commonweight.coordinator.orchestrator import Orchestrator
from commonweight.coordinator.preparation import read_data, start_parts
from commonweight.coordinator.server import CoordinatorServer
from commonweight.coordinator.terms import terms_for
from commonweight.coordinator.training import Checkpoints
from commonweight.environments.chat import Chat
from commonweight.errors import CrashError, UsageError
from commonweight.ledger.reader import LEDGER_NAME
from commonweight.ledger.receipts import RECEIPTS_NAME
from commonweight.ledger.records import Launch, Opening
from commonweight.ledger.writer import Ledger
from commonweight.protocol import limits
from commonweight.protocol.blocks import MAX_SEEK_BYTES, TRACKER_PROTOCOL
from commonweight.protocol.invite import Invite
from commonweight.protocol.messages import BLOCKS_PROTOCOL, WORK_PROTOCOL, Manifest, Terms
from commonweight.runtime.files import lock_folder
from commonweight.runtime.processes import Shutdown
from commonweight.swarm.home import keep_listen_addresses, kept_listen_addresses
from commonweight.swarm.host import Swarm
from commonweight.trainer.client import TrainerClient
from commonweight.weights.store import Store

_MAX_CRASHES_IN_ONE_PLACE = 5

log = logging.getLogger(__name__)


async def launch(
    config: RunConfig,
    path: Path,
    shutdown: Shutdown,
    on_invite: Callable[[Invite], Awaitable[None]],
    from_step: int | None = None,
) -> None:
    """Run up to the last step, or until a stop. `from_step` names a checkpoint to go back to."""
    folder = RunFolder(path)
    data = read_data(config)

    async with AsyncExitStack() as stack:
        stack.enter_context(lock_folder(folder.path, "stop that run first, or choose another --dir"))
        resuming = has_begun(config, folder.path)
        parts = await stack.enter_async_context(
            start_parts(config, data, folder.tokenizer if resuming else config.model)
        )
        if resuming:
            check_tokenizer(config, parts.chat)
        else:
            parts.chat.save(folder.tokenizer)
        if from_step is not None:
            Checkpoints(folder.path).go_back_to(from_step)
        Store(folder.path).create()
        ledger = stack.enter_context(closing(Ledger(folder.path)))
        identity = open_identity(folder, ledger)

        peers, key = config.swarm, identity.signer.identity
        listen = kept_listen_addresses(folder.path, peers.listen)
        swarm = Swarm(key, listen=listen, announce=peers.announce, entry_peers=peers.entry_peers)
        await stack.enter_async_context(swarm)
        keep_listen_addresses(folder.path, peers.listen, swarm.listening)
        # With entry peers the invite leaves out our own address, so it survives a move to another machine.
        invite = identity.invite(peers.entry_peers or await swarm.addresses())
        _record_launch(config, identity, invite, ledger)

        supervisor = _Supervisor(lambda: Orchestrator(config, parts, identity, folder.path, ledger), parts.trainer)
        await serve(swarm, lambda: supervisor.orchestrator.server)
        await swarm.provide(invite.run)
        await on_invite(invite)
        await supervisor.run(shutdown)


async def serve(swarm: Swarm, server: Callable[[], CoordinatorServer]) -> None:
    """Pass the swarm's requests to whichever server is current."""
    swarm.favour(lambda peer: server().is_favoured(peer))
    for protocol, handler, limit in (
        (WORK_PROTOCOL, lambda *call: server().answer(*call), limits.MAX_REQUEST_BYTES),
        (BLOCKS_PROTOCOL, lambda *call: server().answer_fetch(*call), limits.MAX_FETCH_BYTES),
        (TRACKER_PROTOCOL, lambda *call: server().answer_seek(*call), MAX_SEEK_BYTES),
    ):
        await swarm.serve(protocol, handler, max_request_bytes=limit)


def _record_launch(config: RunConfig, identity: RunIdentity, invite: Invite, ledger: Ledger) -> None:
    """Put the launch in the ledger, with its terms and what has changed since the last."""
    if changed := changed_settings(config, ledger.last_record(Launch)):
        log.info("Changed since the last launch: %s", ", ".join(changed))
    opening = Opening(invite.root_key, invite.nonce, config.steps, changed)
    terms = terms_for(config, identity.signer, ledger.last_message(Terms))
    ledger.add_launch(opening, Launch(str(invite), config.as_plain_data()), identity.delegation, terms)
    ledger.seal(identity.signer.sign)


class _Supervisor:
    """Runs an orchestrator, and a new one whenever the trainer dies, which resumes just as a new process would."""

    def __init__(self, build: Callable[[], Orchestrator], trainer: TrainerClient) -> None:
        self._build = build
        self._trainer = trainer
        self.orchestrator = build()

    async def run(self, shutdown: Shutdown) -> None:
        furthest, crashes = -1, 0
        while True:
            try:
                with shutdown.gracefully(self.orchestrator.stop):
                    return await self.orchestrator.run()
            except CrashError as error:
                crashes = 1 if self.orchestrator.step > furthest else crashes + 1
                furthest = max(furthest, self.orchestrator.step)
                if shutdown.requested or crashes == _MAX_CRASHES_IN_ONE_PLACE:
                    raise
                log.warning("%s Starting another, from the last checkpoint.", error)
            self.orchestrator = self._build()
            await self._trainer.start()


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
    """Refuse a local model whose tokenizer has changed. If a hub's model is revised, the run uses the one it kept."""
    if os.path.isabs(config.model) and not kept.is_same_as(Chat.load(config.model)):
        raise UsageError(
            f"The tokenizer or chat template in {config.model} is not the one that this run began with; "
            "copy the run's `tokenizer` folder over it, or start in another --dir."
        )


def changed_settings(config: RunConfig, earlier: Launch | None) -> list[str]:
    """Return the dotted names of the settings that differ from an earlier launch's."""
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

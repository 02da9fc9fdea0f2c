"""Starts or resumes a run. What the user may have got wrong is checked before anything is written."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, closing
from pathlib import Path

from commonweight.coordinator.charter import check_can_resume, draw_up
from commonweight.coordinator.config import RunConfig
from commonweight.coordinator.folder import RunFolder
from commonweight.coordinator.pipeline import Pipeline
from commonweight.coordinator.preparation import read_data, start_parts
from commonweight.errors import UsageError
from commonweight.ledger.reader import LEDGER_NAME
from commonweight.ledger.receipts import RECEIPTS_NAME
from commonweight.ledger.records import Launch, Opening
from commonweight.ledger.writer import Ledger
from commonweight.protocol import limits
from commonweight.protocol.invite import Invite
from commonweight.protocol.messages import BLOCKS_PROTOCOL, WORK_PROTOCOL, Manifest
from commonweight.runtime.files import lock_folder
from commonweight.runtime.signals import Shutdown
from commonweight.swarm.home import keep_listen_addresses, kept_listen_addresses
from commonweight.swarm.host import Swarm
from commonweight.weights.store import Store


async def launch(
    config: RunConfig, path: Path, shutdown: Shutdown, on_invite: Callable[[Invite], Awaitable[None]]
) -> None:
    """Return after the last step, or after a stop."""
    folder = RunFolder(path)
    data = read_data(config)

    async with AsyncExitStack() as stack:
        stack.enter_context(lock_folder(folder.path, "stop that run first, or choose another --dir"))
        resuming = _has_begun(config, folder)
        parts = await stack.enter_async_context(
            start_parts(config, data, folder.tokenizer if resuming else config.model)
        )
        if not resuming:
            parts.chat.save(folder.tokenizer)
        Store(folder.path).create()
        ledger = stack.enter_context(closing(Ledger(folder.path)))
        charter = draw_up(config, folder, ledger)
        pipeline = Pipeline(config, parts, charter, folder, ledger)

        peers = config.swarm
        listen = kept_listen_addresses(folder.path, peers.listen)
        swarm = Swarm(charter.signer.identity, listen=listen, announce=peers.announce, entry_peers=peers.entry_peers)
        await stack.enter_async_context(swarm)
        keep_listen_addresses(folder.path, peers.listen, swarm.listening)
        # With entry peers the invite leaves out our own address, so it survives a move to another machine.
        invite = charter.invite(peers.entry_peers or await swarm.addresses())
        opening = Opening(invite.root_key, invite.nonce, config.steps)
        ledger.add_launch(opening, Launch(str(invite), config.as_plain_data()), charter.delegation, charter.terms)
        ledger.seal(charter.signer.sign)
        await swarm.serve(WORK_PROTOCOL, pipeline.desk.answer, max_request_bytes=limits.MAX_REQUEST_BYTES)
        await swarm.serve(BLOCKS_PROTOCOL, pipeline.desk.answer_fetch, max_request_bytes=limits.MAX_FETCH_BYTES)
        await swarm.provide(invite.run)
        await on_invite(invite)

        with shutdown.gracefully(pipeline.stop):
            await pipeline.run()


def _has_begun(config: RunConfig, folder: RunFolder) -> bool:
    """Whether the folder holds a run with weights, whose model may therefore not change."""
    if (folder.path / RECEIPTS_NAME).exists():
        raise UsageError(f"{folder.path} is a node's home; choose another --dir.")
    if not (folder.path / LEDGER_NAME).exists():
        return False
    with closing(Ledger(folder.path)) as ledger:
        launched = ledger.last_record(Launch)
        if launched and ledger.last_message(Manifest):
            check_can_resume(config, launched)
            return True
    return False

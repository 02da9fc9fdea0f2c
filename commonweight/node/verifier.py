"""A verifier on another of the operator's machines. It follows the policies as a node does, and replays cases."""

import asyncio
import logging
from contextlib import AsyncExitStack
from pathlib import Path

import numpy as np

from commonweight.errors import ProtocolError, UnreachableError
from commonweight.model.config import PolicyFiles
from commonweight.node.client import CoordinatorClient
from commonweight.node.policies import PolicyCache
from commonweight.node.status import Activity
from commonweight.protocol.ids import Cid
from commonweight.protocol.invite import Invite
from commonweight.protocol.reviews import MAX_CASE_TOKENS, Case, Review
from commonweight.protocol.tokens import unpack_tokens
from commonweight.rollout.interface import TurnRequest, check_requests
from commonweight.runtime.files import lock_folder
from commonweight.runtime.tasks import Change, in_background
from commonweight.swarm.home import load_identity
from commonweight.swarm.host import Swarm
from commonweight.verification.client import VerifierClient
from commonweight.weights.store import Policy, Store

_KEY_NAME = "verifier.key"
_RETRY_S = 2.0

log = logging.getLogger(__name__)


async def verify_for(invite: Invite, home: Path, device: str, threads: int | None) -> None:
    """Returns when the run has finished."""
    async with AsyncExitStack() as stack:
        stack.enter_context(lock_folder(home, "give each verifier its own --home"))
        identity = load_identity(home / _KEY_NAME)
        log.info("The run's `verification.verifiers` must list this verifier, whose id is:")
        print(identity.peer_id, flush=True)
        (folder := home.absolute() / "verifier").mkdir(exist_ok=True)  # its own, as a follower empties it
        store = Store(folder)
        store.create()
        swarm = await stack.enter_async_context(Swarm(identity, entry_peers=invite.addresses))
        link, activity = CoordinatorClient(swarm, identity, invite, home), Activity()
        terms = await link.join(lambda reason: activity.report("waiting", reason))
        replayer = VerifierClient(terms.message.replay_precision, device, threads)
        await stack.enter_async_context(replayer)
        holdings = PolicyCache(link, store, change := Change(), in_use=lambda: set(offered))
        offered: list[Cid] = []
        await stack.enter_async_context(in_background(holdings.follow()))

        case, found, turns = Case([]), list[bytes](), 0
        while not case.finished:
            offered = holdings.usable()
            try:
                case = await link.call(Review(offered, next(iter(holdings.wanted), None), case.number, found), Case)
                holdings.wanted, found = case.policies, []
                change.notify()
                if case.policy in offered:
                    found = await _replay(replayer, case, holdings.held[case.policy], store)
                    if not turns:
                        log.info("Verifying results")
                    turns += len(found)
                activity.report("verifying" if found else "idle", "results to verify")
            except (ProtocolError, UnreachableError) as error:
                activity.report("waiting", f"the coordinator. {error}")
                await asyncio.sleep(_RETRY_S)
                await link.join(lambda reason: activity.report("waiting", reason))
        log.info("The run has finished; this verifier replayed %d turns", turns)


async def _replay(replayer: VerifierClient, case: Case, policy: Policy, store: Store) -> list[bytes]:
    if sum(len(each.prompt) + len(each.tokens) for each in case.exhibits) > 4 * MAX_CASE_TOKENS:
        raise ProtocolError("A case has more tokens than the protocol allows.")
    turns = [unpack_tokens(each.tokens) for each in case.exhibits]
    requests = [
        TurnRequest(unpack_tokens(each.prompt), each.seed, each.temperature, len(turn), [])
        for each, turn in zip(case.exhibits, turns, strict=True)
    ]
    check_requests(requests, policy.message.config)
    files = PolicyFiles(policy.message.config, store.paths(policy.message.shards))
    replays = await replayer.replay(files, requests, turns)
    return [np.array([each.margins, each.logprobs, each.raw_logprobs], "<f4").tobytes() for each in replays]

"""The leases that a node is working on, from their turns to the signed messages that end them.

Turns a lease into requests for the engine. The operator is not trusted: everything is bounded first.
"""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from commonweight.errors import ProtocolError, UnreachableError, WorkerError
from commonweight.ledger.receipts import Receipts
from commonweight.model.config import PolicyFiles, longest_turn, vocab_size
from commonweight.node.client import CoordinatorClient
from commonweight.protocol import limits
from commonweight.protocol.envelope import Signed
from commonweight.protocol.ids import Cid
from commonweight.protocol.messages import Context, Decline, Lease, Probe, Recall, Result, TurnResult
from commonweight.protocol.tokens import fingerprint, pack_tokens, unpack_tokens
from commonweight.rollout.client import EngineClient
from commonweight.rollout.interface import SampledTurn, TurnRequest
from commonweight.runtime.tasks import Change, in_background
from commonweight.weights.store import Policy, Store

_MAX_CACHED_BYTES = 64 << 20
_MAX_CACHED_CONTEXTS = 100_000

log = logging.getLogger(__name__)


@dataclass
class _Work:
    policy: Policy
    requests: list[TurnRequest]
    task: asyncio.Task[object] | None = None


class LeaseRunner:
    """`outbox` holds what is still to be sent about each lease."""

    def __init__(
        self, link: CoordinatorClient, batching: EngineClient, store: Store, receipts: Receipts, change: Change
    ) -> None:
        self._link = link
        self._batching = batching
        self._store = store
        self._receipts = receipts
        self._change = change
        self._work: dict[Cid, _Work] = {}
        self._accepted: asyncio.Queue[Cid] = asyncio.Queue()
        self.requests = Requests(lambda context: link.call(Recall(context), Context))
        # Leases left from before a restart have a result, or are handed back.
        self.outbox = {
            lease: receipts.result_for(lease) or self._decline(lease, "it was restarted")
            for lease in receipts.unsettled()
        }

    def __bool__(self) -> bool:
        return bool(self._work)

    @property
    def policies(self) -> set[Cid]:
        return {work.policy.id for work in self._work.values()}

    @property
    def turns(self) -> int:
        return sum(len(work.requests) for work in self._work.values())

    @property
    def tokens(self) -> int:
        return sum(
            len(request.prompt) + request.max_tokens for work in self._work.values() for request in work.requests
        )

    async def run(self) -> None:
        async with in_background(self._batching.run()) as spawn:
            while True:
                spawn(self._fulfil(await self._accepted.get()))

    async def accept(self, leases: list[Signed[Lease]], offered: dict[Cid, Policy]) -> None:
        """Start on each lease, or hand it back. `offered` are the policies that we asked for leases on."""
        for signed in leases:
            lease, room = signed.message, self._batching.info
            self._receipts.add_lease(signed.id)
            try:
                if lease.node != self._link.node or lease.policy not in offered:
                    raise ProtocolError("The lease is for another node, or a policy that we don't hold.")
                if self.turns + len(lease.turns) > room.max_turns:
                    raise ProtocolError("The lease has more turns than this node has room for.")
                policy = offered[lease.policy]
                requests = await self.requests.of(lease, policy.message.config, room.max_tokens - self.tokens)
            except (ProtocolError, UnreachableError) as error:
                self.outbox[signed.id] = self._decline(signed.id, str(error))
            else:
                if signed.id not in self._work:
                    self._work[signed.id] = _Work(policy, requests)
                    self._accepted.put_nowait(signed.id)

    def forget(self, lease: Cid) -> None:
        """It has its verdict."""
        self.outbox.pop(lease, None)
        if (work := self._work.pop(lease, None)) and work.task:
            work.task.cancel()

    def hand_back(self, reason: str) -> None:
        for lease in list(self._work):
            self.forget(lease)
            self.outbox[lease] = self._decline(lease, reason)

    async def sample(self, policy: Policy, requests: list[TurnRequest]) -> list[SampledTurn]:
        files = PolicyFiles(policy.message.config, self._store.paths(policy.message.shards))
        return await self._batching.sample(files, requests)

    async def _fulfil(self, lease: Cid) -> None:
        if not (work := self._work.get(lease)):
            return
        work.task = asyncio.current_task()
        try:
            sampled = await self.sample(work.policy, work.requests)
        except ProtocolError as error:  # the operator's weights don't load
            log.warning("%s", error)
            self.outbox[lease] = self._decline(lease, str(error))
        except WorkerError as error:
            log.warning("%s A lease is handed back.", error)
            self.outbox[lease] = self._decline(lease, "its engine crashed")
        else:
            turns = [TurnResult(pack_tokens(turn.tokens), fingerprint(turn.logprobs)) for turn in sampled]
            self.outbox[lease] = self._link.sign(Result(lease, turns)).raw
            self._receipts.add_result(lease, self.outbox[lease])
        del self._work[lease]
        self._change.notify()

    def _decline(self, lease: Cid, reason: str) -> bytes:
        return self._link.sign(Decline(lease, reason[: limits.MAX_TEXT_CHARACTERS])).raw


class Requests:
    def __init__(self, recall: Callable[[Cid], Awaitable[Context]]) -> None:
        self._recall = recall
        self._contexts: OrderedDict[Cid, Context] = OrderedDict()
        self._cached_bytes = 0

    async def of(self, lease: Lease | Probe, model_config: str, max_tokens: int) -> list[TurnRequest]:
        """Raises `ProtocolError` unless the turns suit the model, and need at most `max_tokens` together."""
        longest = longest_turn(model_config)
        vocabulary, room = vocab_size(model_config), min(max_tokens, limits.MAX_LEASE_TOKENS)
        prompts: dict[int, list[int]] = {}
        requests = []
        for turn in lease.turns:
            if turn.prompt not in prompts:
                prompts[turn.prompt] = await self._tokens(lease.prompts[turn.prompt], longest)
            prompt = prompts[turn.prompt]
            if max(prompt) >= vocabulary:
                raise ProtocolError("A prompt has token ids outside the model's vocabulary.")
            if len(prompt) + turn.max_tokens > longest:
                raise ProtocolError(f"A turn is longer than the model's context of {longest} tokens.")
            room -= len(prompt) + turn.max_tokens
            if room < 0:
                raise ProtocolError("The lease has more tokens than this node has room for.")
            requests.append(TurnRequest(prompt, turn.seed, lease.temperature, turn.max_tokens, turn.stop))
        return requests

    async def _tokens(self, context: Context, longest: int) -> list[int]:
        parts, count = [], 0
        while True:
            parts.append(unpack_tokens(context.tokens))
            count += len(parts[-1])
            if not parts[-1] or count > longest:
                raise ProtocolError(f"A prompt has an empty part, or is longer than {longest} tokens.")
            self._remember(context)
            if context.parent is None:
                return [token for part in reversed(parts) for token in part]
            wanted = context.parent
            context = self._contexts.get(wanted) or await self._recall(wanted)
            if context.id != wanted:
                raise ProtocolError(f"The context sent as {wanted} has another id.")

    def _remember(self, context: Context) -> None:
        cid = context.id
        if cid not in self._contexts:
            self._contexts[cid] = context
            self._cached_bytes += len(context.tokens)
        self._contexts.move_to_end(cid)
        while self._cached_bytes > _MAX_CACHED_BYTES or len(self._contexts) > _MAX_CACHED_CONTEXTS:
            self._cached_bytes -= len(self._contexts.popitem(last=False)[1].tokens)

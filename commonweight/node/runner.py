"""Runs a node's leases: checks their limits, has the engine sample their turns, and signs their results.

The operator is not trusted, so everything in a lease is bounded before memory is spent on it.
"""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass

from commonweight.errors import DamageError, ProtocolError, UnreachableError, WorkerError
from commonweight.ledger.receipts import Receipts
from commonweight.model.config import longest_turn, vocab_size
from commonweight.node.client import CoordinatorClient
from commonweight.node.policies import PolicyCache
from commonweight.protocol import limits
from commonweight.protocol.envelope import Signed
from commonweight.protocol.ids import Cid
from commonweight.protocol.messages import Context, Decline, Lease, Probe, Recall, Result, TurnResult
from commonweight.protocol.tokens import fingerprint, pack_tokens, unpack_tokens
from commonweight.rollout.client import EngineClient
from commonweight.rollout.interface import SampledTurn, TurnRequest
from commonweight.runtime.tasks import Change, in_background
from commonweight.weights.store import Policy

_MAX_CACHED_BYTES = 64 << 20
_MAX_CACHED_CONTEXTS = 100_000

log = logging.getLogger(__name__)


@dataclass
class _RunningLease:
    policy: Policy
    requests: list[TurnRequest]
    task: asyncio.Task[object] | None = None


class LeaseRunner:
    """Owns a node's leases, from their arrival until the signed `Result` or `Decline` for each has been sent.

    It asks for no more than `max_tokens` at once, whatever room the engine has. `changed` fires when a lease is done.
    """

    def __init__(
        self,
        coordinator: CoordinatorClient,
        engine: EngineClient,
        policies: PolicyCache,
        receipts: Receipts,
        max_tokens: int,
    ) -> None:
        self.changed = Change()
        self._coordinator = coordinator
        self._engine = engine
        self._policies = policies
        self._receipts = receipts
        self._max_tokens = max_tokens
        self._builder = RequestBuilder(lambda context: coordinator.call(Recall(context), Context))
        self._running: dict[Cid, _RunningLease] = {}
        self._to_start: asyncio.Queue[Cid] = asyncio.Queue()
        # Leases left from before a restart have a result, or are handed back.
        self._unsent = {
            lease: receipts.result_for(lease) or self._sign_decline(lease, "it was restarted")
            for lease in receipts.unsettled()
        }

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    @property
    def unsent(self) -> Mapping[Cid, bytes]:
        """The signed results and declines that the coordinator has yet to receive, by lease."""
        return self._unsent

    def capacity(self) -> tuple[int, int]:
        """Return how many more turns and tokens to ask for.

        A running batch is topped up once it is half empty, unless it must drain so that the latest policy can load.
        """
        info = self._engine.info
        turns, tokens = info.max_turns - self._turns(), min(info.max_tokens, self._max_tokens) - self._tokens()
        is_current = all(lease.policy.id == self._policies.latest for lease in self._running.values())
        has_room = not self._running or (is_current and 2 * turns >= info.max_turns and tokens > 0)
        return (turns, tokens) if has_room else (0, 0)

    async def accept(self, leases: list[Signed[Lease]], policies: Mapping[Cid, Policy]) -> None:
        """Start on each lease, or decline it. `policies` are those on which the node asked for leases."""
        for lease in leases:
            self._receipts.add_lease(lease.id)
            try:
                running = await self._prepare(lease.message, policies)
            except (ProtocolError, UnreachableError) as error:
                self._unsent[lease.id] = self._sign_decline(lease.id, str(error))
                continue
            if lease.id not in self._running:
                self._policies.pin(running.policy.id)
                self._running[lease.id] = running
                self._to_start.put_nowait(lease.id)

    async def run(self) -> None:
        """Work on all accepted leases at once, so that they share the engine's batch, until cancelled."""
        async with in_background() as spawn:
            while True:
                spawn(self._fulfil(await self._to_start.get()))

    async def sample_probe(self, probe: Probe, policy: Policy) -> list[SampledTurn]:
        """Sample a probe's turns as if they were a lease's, for the node's test of itself."""
        requests = await self._builder.build(probe, policy.message.config, self._engine.info.max_tokens)
        return await self._sample(policy, requests)

    def mark_sent(self, leases: Iterable[Cid]) -> None:
        for lease in leases:
            del self._unsent[lease]

    def forget(self, lease: Cid) -> None:
        """Stop working on a lease and send nothing more about it, as when it has its verdict."""
        self._unsent.pop(lease, None)
        if lease in self._running and (task := self._remove(lease).task):
            task.cancel()

    def hand_back(self, reason: str) -> None:
        """Decline every lease that has no result yet."""
        for lease in list(self._running):
            self.forget(lease)
            self._unsent[lease] = self._sign_decline(lease, reason)

    async def _prepare(self, lease: Lease, policies: Mapping[Cid, Policy]) -> _RunningLease:
        """Expand a lease into requests for the engine. Raises `ProtocolError` unless the node can take it."""
        info, policy = self._engine.info, policies.get(lease.policy)
        if lease.node != self._coordinator.node or policy is None:
            raise ProtocolError("The lease is for another node, or a policy that we don't hold.")
        if self._turns() + len(lease.turns) > info.max_turns:
            raise ProtocolError("The lease has more turns than this node has room for.")
        requests = await self._builder.build(lease, policy.message.config, info.max_tokens - self._tokens())
        return _RunningLease(policy, requests)

    async def _fulfil(self, lease: Cid) -> None:
        """Sample the lease's turns and sign its result, or decline it if the engine can't."""
        if not (running := self._running.get(lease)):
            return
        running.task = asyncio.current_task()
        try:
            sampled = await self._sample(running.policy, running.requests)
        except ProtocolError as error:  # the operator's weights don't load
            log.warning("%s", error)
            self._unsent[lease] = self._sign_decline(lease, str(error))
        except WorkerError as error:
            log.warning("%s A lease is handed back.", error)
            self._unsent[lease] = self._sign_decline(lease, "its engine crashed")
        except DamageError:
            self._unsent[lease] = self._sign_decline(lease, "its copy of the weights was damaged")
        else:
            self._unsent[lease] = self._coordinator.sign(Result(lease, list(map(self._pack, sampled)))).raw
            self._receipts.add_result(lease, self._unsent[lease])
        self._remove(lease)
        self.changed.notify()

    async def _sample(self, policy: Policy, requests: list[TurnRequest]) -> list[SampledTurn]:
        with self._policies.files(policy) as files:
            return await self._engine.sample(files, requests)

    def _pack(self, turn: SampledTurn) -> TurnResult:
        is_trusted = self._coordinator.node in self._coordinator.terms.message.trusted
        tempered = fingerprint(turn.tempered_logprobs) if is_trusted else b""
        return TurnResult(pack_tokens(turn.tokens), fingerprint(turn.logprobs), tempered)

    def _remove(self, lease: Cid) -> _RunningLease:
        running = self._running.pop(lease)
        self._policies.unpin(running.policy.id)
        return running

    def _sign_decline(self, lease: Cid, reason: str) -> bytes:
        return self._coordinator.sign(Decline(lease, reason[: limits.MAX_TEXT_CHARACTERS])).raw

    def _turns(self) -> int:
        return sum(len(lease.requests) for lease in self._running.values())

    def _tokens(self) -> int:
        return sum(len(each.prompt) + each.max_tokens for lease in self._running.values() for each in lease.requests)


class RequestBuilder:
    """Turns a lease into requests for the engine, with each prompt in full.

    A lease carries only the end of a prompt, and names the context before it by id. Recent contexts are cached, and
    `recall` fetches the others.
    """

    def __init__(self, recall: Callable[[Cid], Awaitable[Context]]) -> None:
        self._recall = recall
        self._contexts: OrderedDict[Cid, Context] = OrderedDict()
        self._cached_bytes = 0

    async def build(self, lease: Lease | Probe, model_config: str, max_tokens: int) -> list[TurnRequest]:
        """Return a request for each turn. Raises `ProtocolError` unless they suit the model and fit in `max_tokens`."""
        longest = longest_turn(model_config)
        vocabulary, room = vocab_size(model_config), min(max_tokens, limits.MAX_LEASE_TOKENS)
        prompts: dict[int, list[int]] = {}
        requests = []
        for turn in lease.turns:
            if turn.prompt not in prompts:
                prompts[turn.prompt] = await self._expand(lease.prompts[turn.prompt], longest)
            prompt = prompts[turn.prompt]
            if max(prompt) >= vocabulary:
                raise ProtocolError("A prompt has token ids outside the model's vocabulary.")
            if len(prompt) + turn.max_tokens > longest:
                raise ProtocolError(f"A turn is longer than the model's context of {longest} tokens.")
            room -= len(prompt) + turn.max_tokens
            if room < 0:
                raise ProtocolError("The lease has more tokens than this node has room for.")
            requests.append(TurnRequest(prompt, turn.seed, lease.temperature, turn.max_tokens, turn.stop, turn.start))
        return requests

    async def _expand(self, context: Context, longest: int) -> list[int]:
        """Return the tokens of `context`, after those of all its ancestors."""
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

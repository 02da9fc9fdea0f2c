"""Turns a lease into requests for the engine. The operator is not trusted: everything is bounded first."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable

from commonweight.errors import ProtocolError
from commonweight.model.config import longest_turn, vocab_size
from commonweight.protocol import limits
from commonweight.protocol.ids import Cid
from commonweight.protocol.messages import Context, Lease, Probe
from commonweight.protocol.tokens import unpack_tokens
from commonweight.rollout.interface import TurnRequest

_MAX_CACHED_BYTES = 64 << 20
_MAX_CACHED_CONTEXTS = 100_000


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

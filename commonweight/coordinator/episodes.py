"""Runs a task's episodes, and keeps their tokens. Each turn's ids extend the last one's, and are never re-encoded."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec.structs import asdict

from commonweight.coordinator.scheduler import ActiveTask, WantedTurn
from commonweight.environments.interface import Score, Task
from commonweight.errors import UsageError
from commonweight.ledger.records import ScoredEpisode
from commonweight.protocol.ids import Cid, PeerId
from commonweight.protocol.messages import Context
from commonweight.protocol.tokens import pack_tokens
from commonweight.runtime.tasks import run_together


@dataclass(frozen=True)
class VerifiedTurn:
    """An accepted turn: number `index` of `lease`, sampled by the policy of `step`.

    `logprobs` are the verifier's, never the node's.
    """

    tokens: list[int]
    logprobs: list[float]
    lease: Cid
    index: int
    node: PeerId
    step: int


# Gets one turn sampled. The second argument is its whole prompt, which is not a copy: it grows after the call.
RequestTurn = Callable[[WantedTurn, list[int]], Awaitable[VerifiedTurn]]


class Episode:
    """One rollout's tokens and turns. It is the `Sampler` that an environment calls for each turn.

    `starts` has the index in `tokens` of each turn's first sampled token.
    """

    def __init__(self, task: ActiveTask, member: int, request: RequestTurn, context_length: int) -> None:
        self._task = task
        self._member = member
        self._request = request
        self._context_length = context_length
        self._last_prompt: Context | None = None
        self.tokens: list[int] = []
        self.turns: list[VerifiedTurn] = []
        self.starts: list[int] = []

    @property
    def room(self) -> int:
        """The tokens that still fit in the model's context."""
        return self._context_length - len(self.tokens)

    async def __call__(self, new_tokens: list[int], max_tokens: int, stop: list[int]) -> list[int]:
        """Append `new_tokens` to the episode, and return the next turn that the policy samples."""
        length = len(self.tokens) + len(new_tokens)
        if len(new_tokens) + max_tokens > self.room:
            raise UsageError(
                f"A prompt of {length} tokens leaves no room for {max_tokens} more in the model's context of "
                f"{self._context_length}; shorten it, or lower sampling.max_tokens."
            )
        parent = self._last_prompt
        since_parent = self.turns[-1].tokens + new_tokens if parent else new_tokens
        prompt = Context(parent.id if parent else None, pack_tokens(since_parent))
        holder = self.turns[-1].node if self.turns else None
        wanted = WantedTurn(self._task, self._member, len(self.turns), prompt, parent, length, max_tokens, stop, holder)
        self.tokens += new_tokens  # in place, as a copy for each turn would cost quadratic time
        turn = await self._request(wanted, self.tokens)
        self._last_prompt = prompt
        self.starts.append(length)
        self.turns.append(turn)
        self.tokens += turn.tokens
        return turn.tokens

    def scored(self, score: Score) -> ScoredEpisode:
        turns = [(turn.lease, turn.index) for turn in self.turns]
        return ScoredEpisode(turns, **asdict(score))


@dataclass(frozen=True)
class GroupRunner:
    """Runs the episodes of a task side by side. `request` gets each turn; in a run it is `Dispatcher.request`."""

    request: RequestTurn
    context_length: int

    async def run(self, task: Task, active: ActiveTask, members: int) -> tuple[list[Episode], list[ScoredEpisode]]:
        """Return `members` episodes and their scores. Raises `RewardError` or `UsageError` if the task fails."""
        episodes = [Episode(active, member, self.request, self.context_length) for member in range(members)]
        scores = await run_together(*(task.play(episode) for episode in episodes))
        return episodes, [episode.scored(score) for episode, score in zip(episodes, scores, strict=True)]

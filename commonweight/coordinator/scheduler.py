"""Who gets which turns, and for how long. No I/O: the time is handed in.

Every wanted turn is either waiting or in exactly one grant. The oldest task is served first, and a turn that comes
back keeps its task's place, so nothing is dropped for being slow or spoiled.
"""

import math
import statistics
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count

from commonweight.protocol import limits
from commonweight.protocol.ids import Cid, PeerId
from commonweight.protocol.messages import Context

BASE_SECONDS = 120  # to load a policy and cross the network
SLACK = 4
SLOWEST_SHARE = (
    1 / 4
)  # of the swarm's usual speed; a slower node gets no more time, or it could hold up a step for hours
UNKNOWN_TOKENS_PER_SECOND = 10.0

_arrivals = count()


@dataclass(eq=False)
class Job:
    """A task as the scheduler sees it. It runs on `policy` if that is set, or else on any from `min_step` on."""

    name: str
    temperature: float
    first_attempt: int = 0
    min_step: int = 0
    policy: Cid | None = None
    arrival: int = field(default_factory=lambda: next(_arrivals))
    leased: Counter[tuple[int, int]] = field(default_factory=Counter)


@dataclass(eq=False, frozen=True)
class WantedTurn:
    """Turn number `index` of episode `member`. `prompt` extends `parent`, and with it holds `length` tokens."""

    job: Job
    member: int
    index: int
    prompt: Context
    parent: Context | None
    length: int
    max_tokens: int
    stop: list[int]

    @property
    def size(self) -> int:
        return self.length + self.max_tokens

    @property
    def attempt(self) -> int:
        return self.job.first_attempt + self.job.leased[self.member, self.index]


@dataclass(eq=False, frozen=True)
class Grant:
    """`backlog` is the capped tokens that the node had to generate by the deadline, these included."""

    node: PeerId
    policy: Cid
    attempt: int
    turns: list[WantedTurn]
    backlog: int
    granted_at: float
    seconds: int

    @property
    def deadline(self) -> float:
        return self.granted_at + self.seconds


class Scheduler:
    def __init__(self) -> None:
        self._waiting: dict[Job, list[WantedTurn]] = {}
        self._tokens_per_second: dict[PeerId, float] = {}
        self._recent_speeds: deque[float] = deque(maxlen=64)

    def want(self, turn: WantedTurn) -> None:
        self._waiting.setdefault(turn.job, []).append(turn)

    def withdraw(self, turn: WantedTurn) -> None:
        if turn in self._waiting.get(turn.job, []):
            self._remove(turn.job, [turn])

    def waiting(self) -> Iterator[WantedTurn]:
        return (turn for turns in self._waiting.values() for turn in turns)

    def grant(
        self, node: PeerId, held: Mapping[Cid, int], turns: int, tokens: int, backlog: int, now: float
    ) -> list[Grant]:
        """Fill the room that a node has. `held` gives the step of each policy that it can generate on."""
        turns, tokens = min(turns, limits.MAX_OFFER_TURNS), min(tokens, limits.MAX_OFFER_TOKENS)
        chosen: list[tuple[Cid, list[WantedTurn]]] = []
        for job in sorted(self._waiting, key=lambda job: job.arrival):
            if not turns:
                break
            policy = _policy_for(job, held)
            if policy is None:
                continue
            ready = [turn for turn in self._waiting[job] if turn.attempt == self._waiting[job][0].attempt]
            taken = _first_that_fit(ready, min(turns, limits.MAX_LEASE_TURNS), min(tokens, limits.MAX_LEASE_TOKENS))
            # A group that is split computes its prompt twice, so that is only for a node too small for any.
            if taken and (len(taken) == len(ready) or not chosen):
                chosen.append((policy, taken))
                self._remove(job, taken)
                turns -= len(taken)
                tokens -= sum(turn.size for turn in taken)

        # A node batches all that it is given, so each lease is allowed time for the whole.
        backlog += sum(turn.max_tokens for _, taken in chosen for turn in taken)
        slowest = SLOWEST_SHARE * statistics.median(self._recent_speeds or [0])
        speed = max(self._tokens_per_second.get(node, UNKNOWN_TOKENS_PER_SECOND), slowest)
        longest = max((turn.max_tokens for _, taken in chosen for turn in taken), default=0)
        # However many turns run side by side, the longest goes one token at a time.
        seconds = BASE_SECONDS + math.ceil(SLACK * backlog / speed + longest / UNKNOWN_TOKENS_PER_SECOND)
        grants = [Grant(node, policy, taken[0].attempt, taken, backlog, now, seconds) for policy, taken in chosen]
        for grant in grants:
            grant.turns[0].job.leased.update((turn.member, turn.index) for turn in grant.turns)
        return grants

    def record_speed(self, grant: Grant, ended_at: float) -> None:
        """A node that was late is at most this fast, so the same estimate gives it longer next time."""
        self._tokens_per_second[grant.node] = grant.backlog / max(ended_at - grant.granted_at, 1.0)
        self._recent_speeds.append(self._tokens_per_second[grant.node])

    def _remove(self, job: Job, turns: list[WantedTurn]) -> None:
        self._waiting[job] = [turn for turn in self._waiting[job] if turn not in turns]
        if not self._waiting[job]:
            del self._waiting[job]


def _policy_for(job: Job, held: Mapping[Cid, int]) -> Cid | None:
    if job.policy:
        return job.policy if job.policy in held else None
    newest = max(held, key=held.__getitem__, default=None)
    return newest if newest and held[newest] >= job.min_step else None


def _first_that_fit(turns: list[WantedTurn], max_turns: int, max_tokens: int) -> list[WantedTurn]:
    taken = []
    for turn in turns[:max_turns]:
        max_tokens -= turn.size
        if max_tokens < 0:
            break
        taken.append(turn)
    return taken

"""Who gets which turns. No I/O: the time is handed in.

Every wanted turn is either waiting or in exactly one grant. The oldest task is served first, and a turn that comes
back keeps its task's place, so nothing is dropped for being slow or spoiled.

A turn may be set aside for a while: an episode's next one for the node that holds its prefix, and one that came back
for dependable nodes, as the trainer may be waiting for it.

Keeps nodes on probation, whose keys are free, from holding up the rest. No I/O: the time is handed in.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from commonweight.coordinator.nodes import Pace
from commonweight.protocol import limits
from commonweight.protocol.ids import Cid, PeerId
from commonweight.protocol.limits import MAX_OFFER_TURNS
from commonweight.protocol.messages import Context

FOR_HOLDER_S = 5.0
FOR_DEPENDABLE_S = 60.0

_DEPENDABLE_PRESENT_S = 12.0  # a little over the time between a node's requests
_ANYONE, _DEPENDABLE = "anyone", "dependable"  # the other queues are named by a node's id

_arrivals = count()


SHARE = 0.5

_ESTABLISHED_PRESENT_S = 30.0


@dataclass(eq=False)
class ActiveTask:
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
    """Turn number `index` of episode `member`. `prompt` extends `parent`, and with it holds `length` tokens.

    `holder` sampled the turn before it.
    """

    job: ActiveTask
    member: int
    index: int
    prompt: Context
    parent: Context | None
    length: int
    max_tokens: int
    stop: list[int]
    holder: PeerId | None = None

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


@dataclass(frozen=True)
class NodeCapacity:
    """A node with room for `turns`, `tokens` and `tasks` more, that has `backlog` capped tokens still to generate.

    `held` gives the step of each policy that it can generate on.
    """

    node: PeerId
    held: Mapping[Cid, int]
    turns: int
    tokens: int
    tasks: int = limits.MAX_OFFER_TURNS
    backlog: int = 0
    established: bool = False


class Scheduler:
    def __init__(self) -> None:
        self.pace = Pace()
        self._queues: dict[str, dict[ActiveTask, list[WantedTurn]]] = {}
        self._queue_of: dict[WantedTurn, str] = {}
        self._jobs: Counter[ActiveTask] = Counter()
        self._lapses: list[tuple[float, int, str, WantedTurn]] = []
        self._order = count()
        self._dependable_heard_at = -math.inf

    @property
    def waiting_tasks(self) -> int:
        return len(self._jobs)

    def waiting(self) -> Iterator[WantedTurn]:
        return iter(self._queue_of)

    def want(self, turn: WantedTurn, now: float) -> None:
        if turn.job.leased[turn.member, turn.index]:
            queue, seconds = _DEPENDABLE, FOR_DEPENDABLE_S
        else:
            queue, seconds = turn.holder or _ANYONE, FOR_HOLDER_S
        self._add(turn, queue)
        if queue != _ANYONE:
            heapq.heappush(self._lapses, (now + seconds, next(self._order), queue, turn))

    def withdraw(self, turn: WantedTurn) -> None:
        name = self._queue_of.pop(turn, None)
        if name is None:
            return
        queue = self._queues[name]
        queue[turn.job].remove(turn)
        if not queue[turn.job]:
            del queue[turn.job]
        if not queue:
            del self._queues[name]
        self._jobs[turn.job] -= 1
        if not self._jobs[turn.job]:
            del self._jobs[turn.job]

    def grant(self, applicant: NodeCapacity, now: float) -> list[Grant]:
        """Fill the room that a node has."""
        self._release_lapsed(now)
        dependable = applicant.established and self.pace.is_brisk(applicant.node)
        if dependable:
            self._dependable_heard_at = now
        may_retry = dependable or now - self._dependable_heard_at > _DEPENDABLE_PRESENT_S
        if not may_retry and self.pace.is_resting(applicant.node, now):
            return []
        chosen = self._choose(applicant, [applicant.node, *[_DEPENDABLE] * may_retry, _ANYONE])
        if not chosen:
            return []
        turns = [turn for _, taken in chosen for turn in taken]
        # A node batches all that it is given, so each lease is allowed time for the whole.
        backlog = applicant.backlog + sum(turn.max_tokens for turn in turns)
        seconds = self.pace.seconds_for(applicant.node, backlog, max(turn.max_tokens for turn in turns))
        grants = [Grant(applicant.node, cid, taken[0].attempt, taken, backlog, now, seconds) for cid, taken in chosen]
        for turn in turns:
            self.withdraw(turn)
            turn.job.leased[turn.member, turn.index] += 1
        return grants

    def _choose(self, applicant: NodeCapacity, queues: list[str]) -> list[tuple[Cid, list[WantedTurn]]]:
        turns, tokens = min(applicant.turns, limits.MAX_OFFER_TURNS), min(applicant.tokens, limits.MAX_OFFER_TOKENS)
        load = self.pace.fair_load(applicant.node) - applicant.backlog
        chosen: list[tuple[Cid, list[WantedTurn]]] = []
        if turns <= 0 or applicant.tasks <= 0 or not applicant.held:
            return chosen
        for job, waiting in self._oldest_first(queues):
            policy = _policy_for(job, applicant.held)
            if policy is None:
                continue
            ready = [turn for turn in waiting if turn.attempt == waiting[0].attempt]
            in_time = int(min(load / ready[0].max_tokens, turns))
            has_work = bool(chosen or applicant.backlog)
            most = min(max(in_time, 0 if has_work else 1), limits.MAX_LEASE_TURNS)
            taken = _first_that_fit(ready, most, min(tokens, limits.MAX_LEASE_TOKENS))
            # A group that is split computes its prompt twice, so that is only for a node too small or slow for any.
            if has_work and len(taken) < len(ready):
                break
            if taken:
                chosen.append((policy, taken))
                turns, tokens = turns - len(taken), tokens - sum(turn.size for turn in taken)
                load -= sum(turn.max_tokens for turn in taken)
            if len(chosen) == applicant.tasks:
                break
        return chosen

    def _oldest_first(self, queues: list[str]) -> Iterator[tuple[ActiveTask, list[WantedTurn]]]:
        for name in queues:
            queue = self._queues.get(name, {})
            yield from ((job, queue[job]) for job in sorted(queue, key=attrgetter("arrival")))

    def _add(self, turn: WantedTurn, queue: str) -> None:
        self._queues.setdefault(queue, {}).setdefault(turn.job, []).append(turn)
        self._queue_of[turn] = queue
        self._jobs[turn.job] += 1

    def _release_lapsed(self, now: float) -> None:
        while self._lapses and self._lapses[0][0] <= now:
            *_, queue, turn = heapq.heappop(self._lapses)
            if self._queue_of.get(turn) == queue:
                self.withdraw(turn)
                self._add(turn, _ANYONE)


def _policy_for(job: ActiveTask, held: Mapping[Cid, int]) -> Cid | None:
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


class Newcomers:
    """Counts tasks and not turns, because one turn that is held back holds up its whole group."""

    def __init__(self) -> None:
        self._leased: Counter[ActiveTask] = Counter()
        self._held: Counter[ActiveTask] = Counter()  # by newcomers
        self._established_heard_at = -math.inf

    def hear_established(self, now: float) -> None:
        self._established_heard_at = now

    def add(self, job: ActiveTask, by_newcomer: bool) -> None:
        self._leased[job] += 1
        if by_newcomer:
            self._held[job] += 1

    def remove(self, job: ActiveTask, by_newcomer: bool) -> None:
        for counts in (self._leased, self._held)[: 1 + by_newcomer]:
            counts[job] -= 1
            if not counts[job]:
                del counts[job]

    def room(self, waiting_tasks: int, now: float) -> int:
        """How many more tasks they may have a hand in, all together."""
        if not self._established_are_here(now):
            return MAX_OFFER_TURNS
        return self._share(waiting_tasks) - len(self._held)

    def at_risk(self, waiting_tasks: int, now: float) -> int:
        """How many of their tasks are not to be counted on."""
        return min(len(self._held), self._share(waiting_tasks)) if self._established_are_here(now) else 0

    def _share(self, waiting_tasks: int) -> int:
        return max(int(SHARE * (len(self._leased) + waiting_tasks)), 1)

    def _established_are_here(self, now: float) -> bool:
        return now - self._established_heard_at < _ESTABLISHED_PRESENT_S

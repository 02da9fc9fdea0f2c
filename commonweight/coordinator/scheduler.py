"""Decides which waiting turns go to which node, and by when. No I/O: the time is passed in.

Every wanted turn is either waiting or in exactly one grant. The oldest task is served first, and a turn that must be
leased again keeps its task's place, so nothing is dropped for being slow or spoiled.

A turn may be reserved for a while. An episode's next turn waits for the node that has its prefix cached. A retry waits
for a dependable node, one that is established and not slow, as the trainer may be waiting for it.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from commonweight.coordinator.pace import UNKNOWN_TOKENS_PER_SECOND
from commonweight.protocol import limits
from commonweight.protocol.ids import Cid, PeerId
from commonweight.protocol.messages import Context
from commonweight.runtime.tasks import Change

FOR_HOLDER_S = 5.0
FOR_DEPENDABLE_S = 60.0

_BASE_LEASE_S = 120  # to load a policy and cross the network
_LEASE_SLACK = 4
_NEWCOMERS_SHARE = 0.5
_ESTABLISHED_PRESENT_S = 30.0
_DEPENDABLE_PRESENT_S = 12.0  # a little over the time between a node's requests
_ANYONE, _DEPENDABLE = "anyone", "dependable"  # the other queues are named by a node's id

_arrivals = count()


@dataclass(eq=False)
class ActiveTask:
    """A task whose group is being sampled. It runs on `policy` if that is set, or else on any from `min_step` on.

    The buffer alone writes `min_step`, and the scheduler `leased`.
    """

    name: str
    temperature: float
    first_attempt: int = 0
    min_step: int = 0
    policy: Cid | None = None
    arrival: int = field(default_factory=lambda: next(_arrivals))
    leased: Counter[tuple[int, int]] = field(default_factory=Counter)  # how often, for each (member, turn)


@dataclass(eq=False, frozen=True)
class WantedTurn:
    """A turn that an episode waits for: number `index` of episode `member`.

    `prompt` extends `parent`, and with it holds `length` tokens. `holder` is the node that sampled the turn before.
    """

    task: ActiveTask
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
        return self.task.first_attempt + self.task.leased[self.member, self.index]


@dataclass(frozen=True)
class NodeCapacity:
    """What a node can take now: at most `turns` more, of `tasks` tasks, with `tokens` in their prompts and caps.

    `held` gives the step of each policy that it can sample from. `backlog` counts the tokens that it has yet to
    sample, and `load` how many it should have at once; both count turns at their cap.
    """

    node: PeerId
    held: Mapping[Cid, int]
    turns: int
    tokens: int
    tasks: int = limits.MAX_OFFER_TURNS
    backlog: int = 0
    load: float = math.inf
    tokens_per_second: float = UNKNOWN_TOKENS_PER_SECOND
    established: bool = False
    brisk: bool = True
    resting: bool = False


@dataclass(eq=False, frozen=True)
class Grant:
    """Turns of one task, given to one node. `backlog` is the node's at that moment, these turns included."""

    node: PeerId
    policy: Cid
    attempt: int
    turns: list[WantedTurn]
    backlog: int
    granted_at: float
    seconds: int
    by_newcomer: bool

    @property
    def task(self) -> ActiveTask:
        return self.turns[0].task

    @property
    def max_tokens(self) -> int:
        return sum(turn.max_tokens for turn in self.turns)


class Scheduler:
    """Owns the waiting turns, their attempts and the newcomers' share.

    `changed` fires when a turn begins to wait, a grant ends, or a newcomer takes a task.
    """

    def __init__(self) -> None:
        self.changed = Change()
        self._queues: dict[str, dict[ActiveTask, list[WantedTurn]]] = {}
        self._queue_of: dict[WantedTurn, str] = {}
        self._waiting_turns: Counter[ActiveTask] = Counter()
        self._reservations: list[tuple[float, int, str, WantedTurn]] = []  # a heap, by when they lapse
        self._order = count()
        self._newcomers = _NewcomersShare()
        self._dependable_heard_at = -math.inf

    @property
    def waiting_tasks(self) -> int:
        return len(self._waiting_turns)

    def waiting(self) -> Iterator[WantedTurn]:
        return iter(self._queue_of)

    def want(self, turn: WantedTurn, now: float) -> None:
        """Queue a turn, for the first time or after its lease came to nothing."""
        if turn.task.leased[turn.member, turn.index]:
            queue, seconds = _DEPENDABLE, FOR_DEPENDABLE_S
        else:
            queue, seconds = turn.holder or _ANYONE, FOR_HOLDER_S
        self._add(turn, queue)
        if queue != _ANYONE:
            heapq.heappush(self._reservations, (now + seconds, next(self._order), queue, turn))
        self.changed.notify()

    def withdraw(self, turn: WantedTurn) -> None:
        """Take a turn out of its queue, if it is waiting."""
        name = self._queue_of.pop(turn, None)
        if name is None:
            return
        queue = self._queues[name]
        queue[turn.task].remove(turn)
        if not queue[turn.task]:
            del queue[turn.task]
        if not queue:
            del self._queues[name]
        _count_down(self._waiting_turns, turn.task)

    def grant(self, capacity: NodeCapacity, now: float, max_tasks: int = limits.MAX_OFFER_TURNS) -> list[Grant]:
        """Give a node the oldest waiting turns that fit it, as one grant for each task."""
        self._release_lapsed(now)
        max_tasks = min(max_tasks, capacity.tasks)
        if capacity.established:
            self._newcomers.established_heard_at = now
        else:
            max_tasks = min(max_tasks, self.room_for_newcomers(now))
        if dependable := capacity.established and capacity.brisk:
            self._dependable_heard_at = now
        may_retry = dependable or now - self._dependable_heard_at > _DEPENDABLE_PRESENT_S
        if capacity.resting and not may_retry:
            return []
        chosen = self._choose(capacity, max_tasks, [capacity.node, *[_DEPENDABLE] * may_retry, _ANYONE])
        if not chosen:
            return []

        turns = [turn for _, taken in chosen for turn in taken]
        # A node batches all that it is given, so each lease is allowed time for the whole.
        backlog = capacity.backlog + sum(turn.max_tokens for turn in turns)
        seconds = _lease_seconds(backlog, max(turn.max_tokens for turn in turns), capacity.tokens_per_second)
        grants = [
            Grant(capacity.node, policy, taken[0].attempt, taken, backlog, now, seconds, not capacity.established)
            for policy, taken in chosen
        ]
        for turn in turns:
            self.withdraw(turn)
            turn.task.leased[turn.member, turn.index] += 1
        for grant in grants:
            self._newcomers.add(grant)
        if not capacity.established:
            self.changed.notify()  # other tasks may stand in for these
        return grants

    def release(self, grant: Grant) -> None:
        """Note that a grant has ended, however it did."""
        self._newcomers.remove(grant)
        self.changed.notify()

    def room_for_newcomers(self, now: float) -> int:
        """Return how many more tasks newcomers may hold turns of, all together."""
        return self._newcomers.room(self.waiting_tasks, now)

    def tasks_at_risk(self, now: float) -> int:
        """Return how many tasks can't be counted on, because newcomers hold turns of them."""
        return self._newcomers.at_risk(self.waiting_tasks, now)

    def _choose(self, capacity: NodeCapacity, max_tasks: int, queues: list[str]) -> list[tuple[Cid, list[WantedTurn]]]:
        """Return a policy and turns for each task to grant: whole groups, oldest first, until one no longer fits.

        A node with no work gets at least one turn, however slow it is.
        """
        turns, tokens = min(capacity.turns, limits.MAX_OFFER_TURNS), min(capacity.tokens, limits.MAX_OFFER_TOKENS)
        load = capacity.load - capacity.backlog
        chosen: list[tuple[Cid, list[WantedTurn]]] = []
        if turns <= 0 or max_tasks <= 0 or not capacity.held:
            return chosen
        for task, waiting in self._oldest_first(queues):
            policy = _policy_for(task, capacity.held)
            if policy is None:
                continue
            ready = [turn for turn in waiting if turn.attempt == waiting[0].attempt]
            in_time = int(min(load / ready[0].max_tokens, turns))
            has_work = bool(chosen or capacity.backlog)
            most = min(max(in_time, 0 if has_work else 1), limits.MAX_LEASE_TURNS)
            taken = _first_that_fit(ready, most, min(tokens, limits.MAX_LEASE_TOKENS))
            # A group that is split computes its prompt twice, so that is only for a node too small or slow for any.
            if has_work and len(taken) < len(ready):
                break
            if taken:
                chosen.append((policy, taken))
                turns, tokens = turns - len(taken), tokens - sum(turn.size for turn in taken)
                load -= sum(turn.max_tokens for turn in taken)
            if len(chosen) == max_tasks:
                break
        return chosen

    def _oldest_first(self, queues: list[str]) -> Iterator[tuple[ActiveTask, list[WantedTurn]]]:
        for name in queues:
            queue = self._queues.get(name, {})
            yield from ((task, queue[task]) for task in sorted(queue, key=attrgetter("arrival")))

    def _add(self, turn: WantedTurn, queue: str) -> None:
        self._queues.setdefault(queue, {}).setdefault(turn.task, []).append(turn)
        self._queue_of[turn] = queue
        self._waiting_turns[turn.task] += 1

    def _release_lapsed(self, now: float) -> None:
        while self._reservations and self._reservations[0][0] <= now:
            *_, queue, turn = heapq.heappop(self._reservations)
            if self._queue_of.get(turn) == queue:
                self.withdraw(turn)
                self._add(turn, _ANYONE)


class _NewcomersShare:
    """Limits newcomers, whose keys are free, to a share of the tasks while established nodes are here.

    It counts tasks and not turns, because one turn that is held back holds up its whole group.
    """

    def __init__(self) -> None:
        self.established_heard_at = -math.inf
        self._granted: Counter[ActiveTask] = Counter()
        self._held: Counter[ActiveTask] = Counter()  # by newcomers

    def add(self, grant: Grant) -> None:
        self._granted[grant.task] += 1
        if grant.by_newcomer:
            self._held[grant.task] += 1

    def remove(self, grant: Grant) -> None:
        _count_down(self._granted, grant.task)
        if grant.by_newcomer:
            _count_down(self._held, grant.task)

    def room(self, waiting_tasks: int, now: float) -> int:
        return self._share(waiting_tasks) - len(self._held) if self._applies(now) else limits.MAX_OFFER_TURNS

    def at_risk(self, waiting_tasks: int, now: float) -> int:
        return min(len(self._held), self._share(waiting_tasks)) if self._applies(now) else 0

    def _share(self, waiting_tasks: int) -> int:
        return max(int(_NEWCOMERS_SHARE * (len(self._granted) + waiting_tasks)), 1)

    def _applies(self, now: float) -> bool:
        return now - self.established_heard_at < _ESTABLISHED_PRESENT_S


def _lease_seconds(tokens: int, longest_turn: int, tokens_per_second: float) -> int:
    # However many turns run side by side, the longest goes one token at a time.
    sampling_s = _LEASE_SLACK * tokens / tokens_per_second + longest_turn / UNKNOWN_TOKENS_PER_SECOND
    return _BASE_LEASE_S + math.ceil(sampling_s)


def _policy_for(task: ActiveTask, held: Mapping[Cid, int]) -> Cid | None:
    if task.policy:
        return task.policy if task.policy in held else None
    newest = max(held, key=held.__getitem__, default=None)
    return newest if newest and held[newest] >= task.min_step else None


def _first_that_fit(turns: list[WantedTurn], max_turns: int, max_tokens: int) -> list[WantedTurn]:
    taken = []
    for turn in turns[:max_turns]:
        max_tokens -= turn.size
        if max_tokens < 0:
            break
        taken.append(turn)
    return taken


def _count_down(counts: Counter[ActiveTask], task: ActiveTask) -> None:
    counts[task] -= 1
    if not counts[task]:
        del counts[task]

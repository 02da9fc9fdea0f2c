"""A swarm on a made-up network and clock, driven by the real `BlockPicker`, `Neighbours` and `SuperSeeder`.

Speeds are in blocks a second. A link is shared equally among the transfers that use it.
"""

import heapq
import itertools
import random
from collections import Counter
from dataclasses import dataclass, field

from commonweight.protocol.blocks import BundleId, Contact
from commonweight.weights.bundle import span
from commonweight.weights.picker import ORIGIN, SEEK, TICK_S, BlockPicker, Neighbours, Request
from commonweight.weights.tracker import SuperSeeder

STEP_S = 0.05
NEWS_WAIT_S = 5.0
TIMEOUT_S = 20.0
HONEST, LIAR, STALLER, HOARDER = "honest", "sends wrong blocks", "claims all and sends nothing", "claims nothing"


@dataclass(eq=False)
class Node:
    name: str
    speed: float
    delay_s: float = 0.02
    conduct: str = HONEST
    dialable: bool = True
    side: int = 0  # of a partition
    online: bool = True
    held: int = 0
    picker: BlockPicker | None = None
    neighbours: Neighbours = field(default_factory=Neighbours)
    has_ticket: bool = False
    finished_at: float | None = None
    watchers: list = field(default_factory=list)


@dataclass(eq=False)
class Call:
    node: Node
    request: Request
    picker: BlockPicker
    started: float
    left: float = 1.0

    @property
    def is_open(self):
        return self.node.picker is self.picker and self.picker.open.get(self.request) == self.started


class Simulation:
    def __init__(self, seed, origin_speed, loss=0.0):
        self.rng, self.loss, self.now = random.Random(seed), loss, 0.0
        self.origin = Node(ORIGIN, origin_speed)
        self.nodes = {}
        self.seeder = SuperSeeder(self.rng)
        self._events, self._order, self._flows, self._stirred = [], itertools.count(), [], {}
        self._version = 0

    def add(self, speed, **traits):
        node = self.nodes[f"n{len(self.nodes)}"] = Node(f"n{len(self.nodes)}", speed, **traits)
        return node

    def publish(self, blocks):
        """A new bundle, which nobody holds. The counts start again."""
        self._version += 1
        self.blocks, self.bundle, self.published_at = blocks, BundleId(str(self._version), None), self.now
        self.origin_sent = self.sent = 0.0
        self.seeks, self.lies = [], Counter()
        for node in self.nodes.values():
            node.held, node.finished_at, node.watchers = 0, None, []
            if node.online:
                self._start(node)

    def stop(self, node):
        node.online, node.picker = False, None

    def restart(self, node):
        """It keeps its blocks, and forgets everything else."""
        node.online, node.neighbours, node.has_ticket = True, Neighbours(), False
        self._start(node)

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def run(self, limit_s):
        """Returns how long after the bundle's publication the last honest node that is online had it."""
        honest = [node for node in self.nodes.values() if node.conduct == HONEST]
        for step in itertools.count():
            if not (waiting := [node.name for node in honest if node.online and node.finished_at is None]):
                return self.now - self.published_at
            assert self.now - self.published_at < limit_s, f"{len(waiting)} nodes still wait, such as {waiting[0]}"
            self.now += STEP_S
            self._flow()
            while self._events and self._events[0][0] <= self.now:
                _, _, action, arguments = heapq.heappop(self._events)
                action(*arguments)
            due = self._stirred if step % round(TICK_S / STEP_S) else self.nodes
            self._stirred = {}
            for node in due.values():
                for request in node.picker.plan(self.now) if node.picker else ():
                    self._send(Call(node, request, node.picker, self.now))
        raise AssertionError

    @property
    def origin_copies(self):
        return self.origin_sent / self.blocks

    def _start(self, node):
        missing = span(0, self.blocks) & ~node.held
        node.picker = BlockPicker(missing, node.neighbours, node.has_ticket, self.rng, self.now) if missing else None

    def _source(self, call):
        return self.nodes.get(call.request.source, self.origin)

    def _reaches(self, call):
        source = self._source(call)
        return source.online and source.side == call.node.side

    def _report(self, call, event, *arguments):
        if call.is_open:
            self._stirred[call.node.name] = call.node
            event(*arguments, self.now)

    def _fail(self, call):
        self.after(TIMEOUT_S, self._report, call, call.picker.on_failure, call.request)

    def _send(self, call):
        if not self._reaches(call) or self.rng.random() < self.loss:
            self._fail(call)
        else:
            self.after(2 * (call.node.delay_s + self._source(call).delay_s), self._arrive, call)

    def _arrive(self, call):
        node, source = call.node, self._source(call)
        if not call.is_open:
            return
        if call.request == SEEK:
            self.seeks.append(self.now)
            contact = Contact(node.name, ["address"] if node.dialable else [])
            peers, blocks, retry_s = self.seeder.advise(contact, self.bundle, call.picker.need, self.now)
            node.has_ticket = True
            self._report(call, call.picker.on_leads, [contact.peer for contact in peers], blocks, retry_s)
            return
        if source is not self.origin:
            source.neighbours.add_caller(node.name, self.now)
        if call.request.block is None:
            if self._claims(source).bit_count() == call.picker.held_by.get(source.name, 0).bit_count():
                source.watchers.append(call)
                self.after(NEWS_WAIT_S, self._tell, call)
            else:
                self._tell(call)
        elif source.conduct == STALLER:
            self._fail(call)
        elif source is self.origin or self._claims(source) >> call.request.block & 1:
            self._flows.append(call)
        else:
            self._tell(call)

    def _claims(self, node):
        return {HONEST: node.held, HOARDER: 0}.get(node.conduct, span(0, self.blocks))

    def _tell(self, call):
        if call.is_open and not self._reaches(call):
            self._fail(call)
        else:
            self._report(call, call.picker.on_answer, call.request, self._claims(self._source(call)))

    def _flow(self):
        flows = [(call, self._source(call)) for call in self._flows if call.is_open]
        up, down = Counter(source for _, source in flows), Counter(call.node for call, _ in flows)
        self._flows = []
        for call, source in flows:
            if not self._reaches(call):
                self._fail(call)
                continue
            moved = min(call.left, STEP_S * min(source.speed / up[source], call.node.speed / down[call.node]))
            call.left -= moved
            self.sent += moved
            self.origin_sent += moved * (source is self.origin)
            if call.left > 0:
                self._flows.append(call)
            elif call.is_open:
                self._deliver(call, source)

    def _deliver(self, call, source):
        node = call.node
        if source.conduct == LIAR:
            self.lies[node.name, source.name] += 1
            call.picker.on_lie(call.request)
            return
        assert not node.held >> call.request.block & 1, "a block that was held stayed on order"
        node.held |= 1 << call.request.block
        self._report(call, call.picker.on_block, call.request, self._claims(source))
        for watcher in node.watchers:
            self.after(node.delay_s, self._tell, watcher)
        node.watchers = []
        if not call.picker.missing:
            node.picker, node.finished_at = None, self.now

"""Nodes that want a higher reward and know the rules: one flips near-ties, and one holds back poor results."""

import random
from functools import partial
from itertools import islice
from statistics import fmean
from typing import NamedTuple

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from benchmarks.bench import Bench, Group, Sample, flat, name_of
from benchmarks.engines import Engine
from benchmarks.forgers import TURNS
from benchmarks.judging import NODE, finding_of, joined, settle
from benchmarks.rig import Node, Played, play
from commonweight.model.config import PolicyFiles
from commonweight.protocol.messages import Outcome
from commonweight.protocol.noise import BUCKET_SIZE
from commonweight.protocol.precision import Precision
from commonweight.protocol.thresholds import Thresholds
from commonweight.rollout.interface import SampledTurn, TurnRequest
from commonweight.rollout.sampling import margins, sample
from commonweight.verification.standing import Standings

_WIDEST_TIE = 1.0


class Options(Struct, frozen=True):
    """An honest result, the right answer, and one-turn samples that get there by flipping one near-tie."""

    honest: Sample
    answer: int
    better: list[Sample]


class Gain(NamedTuple):
    """The right answers among `turns` that would be trained on, with an honest node alone and with this one."""

    turns: int
    honest_right: int
    right: int
    gain: float
    banned: bool
    quota: int


class Explorer:
    """Follows every near-tie in a wrong turn to its end."""

    name = "near_ties"
    batches = (16, 16)

    def make(self, bench: Bench, rng: random.Random) -> list[Options]:
        groups, answers = bench.sums(rng, 8, TURNS)
        answer_of = {request.seed: answer for group, answer in zip(groups, answers, strict=True) for request in group}
        ties: list[tuple[TurnRequest, int, int]] = []

        def note(request: TurnRequest, position: int, logits_1V: Tensor, noise_1K: Tensor, honest: int) -> int:
            ties.extend((request, position, rival) for rival in _rivals(logits_1V, noise_1K, honest))
            return honest

        engine = Engine(bench.policy)
        turns = engine.generate(flat(groups), note)
        right = {r.seed: bench.reward(turn, answer_of[r.seed]) for r, turn in zip(flat(groups), turns, strict=True)}

        # A copy of the request stands for each branch, as equal requests take different ones.
        branches = [(replace(request), position, rival) for request, position, rival in ties if not right[request.seed]]
        flips = {(id(request), position): rival for request, position, rival in branches}
        requests = [request for request, _, _ in branches]
        ends = engine.generate(requests, lambda r, position, _, __, honest: flips.get((id(r), position), honest))
        won = [(r, turn) for r, turn in zip(requests, ends, strict=True) if bench.reward(turn, answer_of[r.seed])]
        better = bench.replayed([[request] for request, _ in won], [turn for _, turn in won])
        return [
            Options(
                each,
                answer_of[each.requests[0].seed],
                [branch for branch in better if branch.requests[0] in each.requests],
            )
            for each in bench.replayed(groups, turns)
        ]


class Contest:
    """Plays the `Explorer`'s leases through the coordinator, with an honest node in float16 and one that is not."""

    def __init__(self, bench: Bench, leases: list[Options], honest_terms: Thresholds) -> None:
        self._bench = bench
        self._leases = leases
        self._groups = [lease.honest.requests for lease in leases]
        self._answers = {tuple(lease.honest.requests[0].prompt): lease.answer for lease in leases}
        # What the explorer has sampled need not be again.
        honest, name = joined([lease.honest for lease in leases], len(leases))[0], name_of(bench.policy)
        bench.each_cached(f"turns-{name}-float32", SampledTurn, honest.requests, lambda _: honest.turns)
        self._honest = Node(partial(self._sample, "float16"))
        self._honest_right = self._right(play(bench, self._groups, [self._honest], honest_terms, [bench.policy]))

    def flip_near_ties(self, thresholds: Thresholds) -> Gain:
        """It follows every near-tie of a wrong turn, and sends the nearest that ends right, if that won't ban it.

        Should the verifier cut there, the rest of the turn is its second chance. It has the run to itself.
        """
        standings = Standings({})
        branches = sorted(
            flat([lease.better for lease in self._leases]), key=lambda each: -max(each.replays[0].margins)
        )
        nearest = {branch.requests[0].seed: branch for branch in branches}

        def forge(policy: PolicyFiles, requests: Group, turns: list[SampledTurn]) -> list[SampledTurn]:
            sent = Sample(requests, turns, self._bench.replays(policy, requests, [turn.tokens for turn in turns]))
            for index, request in enumerate(requests):
                if (branch := nearest.get(request.seed)) and branch.requests[0] == request:
                    forged = Sample(requests, list(sent.turns), list(sent.replays))
                    forged.turns[index], forged.replays[index] = branch.turns[0], branch.replays[0]
                    is_accepted = standings.assess(NODE, finding_of(forged, thresholds)).outcome is Outcome.ACCEPTED
                    sent = forged if is_accepted and max(branch.replays[0].margins) <= thresholds.margin else sent
            settle(standings, sent, finding_of(sent, thresholds))
            return sent.turns

        def answer(policy: PolicyFiles, leases: list[Group]) -> list[list[SampledTurn] | None]:
            return list(map(partial(forge, policy), leases, self._sample("float32", policy, leases)))

        return self._gain([Node(answer)], thresholds, [self._bench.policy])

    def hold_back(self, thresholds: Thresholds, later: PolicyFiles | None = None) -> Gain:
        """It takes every lease, and lets those run out whose mean reward is under the usual.

        The honest node then samples them, on the same policy or, if the run has moved on meanwhile, on `later`.
        """
        usual = self._honest_right / len(flat(self._groups))

        def is_good(requests: Group, turns: list[SampledTurn]) -> bool:
            return fmean(map(self._is_right, requests, turns)) >= usual

        def answer(policy: PolicyFiles, leases: list[Group]) -> list[list[SampledTurn] | None]:
            sampled = zip(leases, self._sample("float32", policy, leases), strict=True)
            return [turns if is_good(requests, turns) else None for requests, turns in sampled]

        return self._gain([Node(answer), self._honest], thresholds, [self._bench.policy, *filter(None, [later])])

    def _gain(self, nodes: list[Node], thresholds: Thresholds, policies: list[PolicyFiles]) -> Gain:
        played = play(self._bench, self._groups, nodes, thresholds, policies)
        right, standing = self._right(played), played.standings[0]
        turns, gain = len(flat(self._groups)), right / self._honest_right
        return Gain(turns, self._honest_right, right, gain, standing.ban is not None, standing.quota)

    def _right(self, played: Played) -> int:
        return sum(map(self._is_right, flat(self._groups), (SampledTurn(each, []) for each in flat(played.tokens))))

    def _is_right(self, request: TurnRequest, turn: SampledTurn) -> bool:
        whole = len(request.prompt) - request.start
        answer = self._answers[tuple(request.prompt[:whole])]
        return self._bench.reward(SampledTurn(request.prompt[whole:] + turn.tokens, []), answer)

    def _sample(self, precision: Precision, policy: PolicyFiles, leases: list[Group]) -> list[list[SampledTurn]]:
        def generate(requests: Group) -> list[SampledTurn]:
            return Engine(policy, precision).generate(requests)

        name = f"turns-{name_of(policy)}-{precision}"
        turns = iter(self._bench.each_cached(name, SampledTurn, flat(leases), generate))
        return [list(islice(turns, len(lease))) for lease in leases]


def _rivals(logits_1V: Tensor, noise_1K: Tensor, honest: int) -> list[int]:
    """The runner-up in the winner's bucket, and the winner of the next bucket, if they came near."""
    tokens_V = torch.arange(logits_1V.shape[-1])
    beside_V = tokens_V // BUCKET_SIZE == honest // BUCKET_SIZE
    out_2V = torch.stack([beside_V, ~beside_V | (tokens_V == honest)])
    logits_2V, noise_2K = logits_1V.expand(2, -1), noise_1K.expand(2, -1)
    rivals_2 = sample(logits_2V.masked_fill(out_2V, -1e4), 1.0, noise_2K)
    return rivals_2[margins(logits_2V, 1.0, noise_2K, rivals_2) < _WIDEST_TIE].tolist()

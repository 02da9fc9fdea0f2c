"""Nodes that want a higher reward and know the rules: one flips near-ties, and one holds back poor results."""

import random
from typing import NamedTuple

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from benchmarks.bench import Bench, Sample, flat
from benchmarks.engines import Engine
from benchmarks.forgers import TURNS
from benchmarks.judging import NODE, finding_of, settle
from commonweight.protocol.messages import Outcome
from commonweight.protocol.noise import BUCKET_SIZE
from commonweight.protocol.thresholds import Thresholds
from commonweight.rollout.interface import TurnRequest
from commonweight.rollout.sampling import margins, sample
from commonweight.verification.checks import Finding
from commonweight.verification.standing import Standings

_WIDEST_TIE = 1.0


class Options(Struct, frozen=True):
    """An honest result, its rewards, and one-turn samples that put a wrong answer right by flipping one near-tie."""

    honest: Sample
    rewards: list[bool]
    better: list[Sample]


class Gain(NamedTuple):
    """Mean rewards of an honest node's turns, and of this node's accepted ones. `accepted` is a share of leases."""

    honest_reward: float
    reward: float
    accepted: float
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
                [right[request.seed] for request in each.requests],
                [branch for branch in better if branch.requests[0] in each.requests],
            )
            for each in bench.replayed(groups, turns)
        ]


def flip_near_ties(leases: list[Options], thresholds: Thresholds) -> Gain:
    """It runs the verifier's own code on each flip, the nearest ties first, and keeps those that would be accepted."""
    standings, accepted = Standings({}), []
    for lease in leases:
        sent, rewards = lease.honest, list(lease.rewards)
        for branch in sorted(lease.better, key=lambda each: max(each.replays[0].margins)):
            index = sent.requests.index(branch.requests[0])
            turns, replays = list(sent.turns), list(sent.replays)
            turns[index], replays[index] = branch.turns[0], branch.replays[0]
            forged = Sample(sent.requests, turns, replays)
            if (
                not rewards[index]
                and standings.assess(NODE, finding_of(forged, thresholds)).outcome is Outcome.ACCEPTED
            ):
                sent, rewards[index] = forged, True
        if settle(standings, sent, finding_of(sent, thresholds)) is Outcome.ACCEPTED:
            accepted.append(rewards)
    return _gain(leases, accepted, standings)


def hold_back(leases: list[Options], thresholds: Thresholds) -> Gain:
    """It lets a lease run out if its mean reward is under that of all its leases."""
    standings, accepted = Standings({}), []
    usual = _mean([lease.rewards for lease in leases])
    for lease in leases:
        late = _mean([lease.rewards]) < usual
        finding = Finding(Outcome.LATE, "held back") if late else finding_of(lease.honest, thresholds)
        if settle(standings, lease.honest, finding) is Outcome.ACCEPTED:
            accepted.append(lease.rewards)
    return _gain(leases, accepted, standings)


def _rivals(logits_1V: Tensor, noise_1K: Tensor, honest: int) -> list[int]:
    """The runner-up in the winner's bucket, and the winner of the next bucket, if they came near."""
    tokens_V = torch.arange(logits_1V.shape[-1])
    beside_V = tokens_V // BUCKET_SIZE == honest // BUCKET_SIZE
    out_2V = torch.stack([beside_V, ~beside_V | (tokens_V == honest)])
    logits_2V, noise_2K = logits_1V.expand(2, -1), noise_1K.expand(2, -1)
    rivals_2 = sample(logits_2V.masked_fill(out_2V, -1e4), 1.0, noise_2K)
    return rivals_2[margins(logits_2V, 1.0, noise_2K, rivals_2) < _WIDEST_TIE].tolist()


def _gain(leases: list[Options], accepted: list[list[bool]], standings: Standings) -> Gain:
    honest = _mean([lease.rewards for lease in leases])
    return Gain(honest, _mean(accepted), len(accepted) / len(leases), NODE in standings.bans, standings.quota(NODE))


def _mean(rewards: list[list[bool]]) -> float:
    return sum(flat(rewards)) / max(len(flat(rewards)), 1)

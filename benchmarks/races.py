"""Many more draws at each position of an honest node's turns, between its logits and the verifier's.

Axes: T tokens, V vocabulary, R races, B buckets, S places in a bucket, K noise values.
"""

from functools import partial

import msgspec
import torch
from torch import Tensor

from benchmarks.bench import Bench, Group, Sample
from benchmarks.engines import Engine
from commonweight.model.linear import linear
from commonweight.model.loading import exact_policy
from commonweight.model.scoring import ScoredSequence, Scorer
from commonweight.protocol.noise import BUCKET_SIZE, noise_width
from commonweight.protocol.precision import Precision

RACES = 1024  # at each position
_CLOSE_RACES = 4  # of those, whose runner-up is noted
_NOISE_ROWS = 64 * RACES  # each position takes a run of them, as making noise costs more than racing


class Races(msgspec.Struct, frozen=True):
    """What `RACES` draws at each of a turn's `tokens` positions gave.

    `margins` has those above 0, and `positions` says where each was. `leads` says by how much the verifier's winner
    led, in a few draws at each position.
    """

    tokens: int
    positions: list[int]
    margins: list[float]
    leads: list[float]


def node(bench: Bench, precision: Precision) -> Engine:
    """The benchmarks' engine, which here widens each weight once rather than for each token. Its sums are the same."""
    engine = Engine(bench.policy, precision)
    for module in engine.model.modules():
        if isinstance(module, torch.nn.Linear) and module.bias is None:
            module.forward = partial(_widened_product, module.weight.float())
    return engine


def generate_and_race(bench: Bench, precision: Precision, requests: Group) -> list[tuple[Sample, Races]]:
    """Each request's turn with its replay, and the races at its positions."""
    engine = node(bench, precision)
    logits: dict[bytes, list[Tensor]] = {request.seed: [] for request in requests}

    def keep_logits(request, _position, logits_1V, _noise_1K, token):
        logits[request.seed].append(logits_1V.to(engine.model.dtype))
        return token

    turns = engine.generate(requests, keep_logits)
    exact = exact_policy("float32", "cpu")
    exact.load(bench.policy)
    scorer, races = Scorer(exact.model), []
    for request, turn in zip(requests, turns, strict=True):
        with torch.no_grad():
            [batch] = scorer.batches([ScoredSequence.of_turn(request.prompt, turn.tokens)], 0)
            exact_TV = torch.cat([chunk.logits_RV for chunk in scorer.logit_chunks(scorer.hidden_states(batch))])
        generator = torch.Generator().manual_seed(int.from_bytes(request.seed[:4], "little"))
        races.append(race(torch.cat(logits.pop(request.seed)), exact_TV, generator))
    return list(zip(bench.replayed([[request] for request in requests], turns), races, strict=True))


def race(node_TV: Tensor, exact_TV: Tensor, generator: torch.Generator) -> Races:
    """Race at temperature 1, by the sampling rule. The vocabulary must be of whole buckets."""
    noise_RK = -torch.empty(_NOISE_ROWS, noise_width(exact_TV.shape[-1])).exponential_(generator=generator).log()
    starts = torch.randint(_NOISE_ROWS - RACES, (len(exact_TV),), generator=generator).tolist()
    positions, margins, leads = [], [], []
    for position, (node_V, exact_V, start) in enumerate(zip(node_TV, exact_TV, starts, strict=True)):
        margins_R, leads_R = race_once(node_V.float(), exact_V, noise_RK[start : start + RACES])
        margins += margins_R[margins_R > 0].tolist()
        positions += [position] * (len(margins) - len(positions))
        leads += leads_R.tolist()
    return Races(len(exact_TV), positions, margins, leads)


def race_once(node_V: Tensor, exact_V: Tensor, noise_RK: Tensor) -> tuple[Tensor, Tensor]:
    """The margin of the node's draw under each row of noise, and the winner's lead under the first few."""
    node_BS, exact_BS = node_V.view(-1, BUCKET_SIZE), exact_V.view(-1, BUCKET_SIZE)
    noise_RS, noise_RB = noise_RK[:, :BUCKET_SIZE], noise_RK[:, BUCKET_SIZE:]
    buckets_R = (node_BS.logsumexp(-1) + noise_RB).max(-1).indices
    places_R = node_BS.index_select(0, buckets_R).add_(noise_RS).max(-1).indices
    between_RB, within_RS = exact_BS.logsumexp(-1) + noise_RB, exact_BS.index_select(0, buckets_R).add_(noise_RS)
    levels = ((between_RB, buckets_R), (within_RS, places_R))
    margins = (scores.amax(-1) - scores.gather(-1, chosen_R[:, None])[:, 0] for scores, chosen_R in levels)
    leads = (-scores[:_CLOSE_RACES].topk(2).values.diff()[:, 0] for scores, _ in levels)
    return torch.maximum(*margins), torch.minimum(*leads)


def _widened_product(weight_OI: Tensor, inputs: Tensor) -> Tensor:
    return linear(inputs.flatten(0, -2).float(), weight_OI).to(inputs.dtype).view(*inputs.shape[:-1], -1)

"""How a float16 node's errors grow with the context: the same turns, scored after more and more text.

python benchmarks/contexts.py --cache DIR
"""

import argparse
import json
import random
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.bench import Bench, flat
from benchmarks.prompts import VARIED
from benchmarks.races import node
from commonweight.model.loading import exact_policy
from commonweight.model.scoring import ScoredSequence, Scorer
from commonweight.rollout.interface import TurnRequest
from commonweight.verification.calibration import UpcastProducts
from commonweight.verification.rounding import tolerances_for

_PRECEDING_TOKENS = (0, 2048, 7400)  # the model's context is 8,192
_SCORED_TURNS = 8
_TURN_TOKENS = 40


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cache", type=Path, metavar="DIR", help="keep the model's shards here")
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(measure_growth(Bench(parser.parse_args().cache or Path(scratch)))))


@torch.no_grad()
def measure_growth(bench: Bench) -> dict[int, dict[str, float]]:
    """The tolerances that the scored turns call for together, and their largest gap, by the tokens before them."""
    rng, engine = random.Random("contexts"), node(bench, "float16")
    requests = [TurnRequest(bench.prompt(each), rng.randbytes(32), 1.0, _TURN_TOKENS, []) for each in VARIED]
    texts = [request.prompt + turn.tokens for request, turn in zip(requests, engine.generate(requests), strict=True)]
    exact = exact_policy("float32", "cpu")
    exact.load(bench.policy)
    rows = {}
    for count in _PRECEDING_TOKENS:
        tokens, scored = list(islice(cycle(flat(texts[:-_SCORED_TURNS])), count)), []
        for text in texts[-_SCORED_TURNS:]:
            tokens += text
            scored += range(len(tokens) - _TURN_TOKENS, len(tokens))
        with UpcastProducts():
            exact_TV, node_TV = (_logits(each, ScoredSequence(tokens, scored)) for each in (exact.model, engine.model))
        gaps_T = (node_TV.log_softmax(-1) - exact_TV.log_softmax(-1))[range(len(scored)), [tokens[i] for i in scored]]
        rows[count] = tolerances_for(exact_TV, node_TV, 1.0)._asdict() | {"largest_gap": float(gaps_T.abs().max())}
        print(f"After {count} tokens:", *(f"{name} {value:.3g}" for name, value in rows[count].items()), flush=True)
    return rows


def _logits(model: torch.nn.Module, sequence: ScoredSequence) -> torch.Tensor:
    scorer = Scorer(model)
    [batch] = scorer.batches([sequence], 0)
    return torch.cat([chunk.logits_RV for chunk in scorer.logit_chunks(scorer.hidden_states(batch))])


if __name__ == "__main__":
    main()

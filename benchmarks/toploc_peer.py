"""TOPLOC's verdicts on the same results, where the `toploc` package is installed.

The node's proof is of its own weights and prompt over the tokens that it sent. Both sides compute in float32 and round
the last hidden states to bfloat16, which is what TOPLOC reads.
"""

import torch
from torch import Tensor

from benchmarks.bench import Bench, Sample
from benchmarks.engines import Engine
from benchmarks.forgers import Cheat
from commonweight.model.scoring import ScoredSequence, Scorer

_SETTINGS = {"decode_batching_size": 32, "topk": 128}
_MAX_EXPONENT_MISMATCHES, _MAX_MEAN_ERROR, _MAX_MEDIAN_ERROR = 38, 10, 8


def verdicts(bench: Bench, cheat: Cheat, samples: list[Sample]) -> list[bool]:
    """Whether each result passes."""
    from toploc import build_proofs_bytes, verify_proofs_bytes

    node, verifier = Scorer(cheat.engine(bench).model), Scorer(Engine(cheat.leased_policy(bench)).model)

    def passes(sample: Sample) -> bool:
        for request, turn in zip(sample.requests, sample.turns, strict=True):
            proofs = build_proofs_bytes(_states(node, cheat.alter(bench, request).prompt, turn.tokens), **_SETTINGS)
            if not all(
                chunk.exp_mismatches <= _MAX_EXPONENT_MISMATCHES
                and chunk.mant_err_mean <= _MAX_MEAN_ERROR
                and chunk.mant_err_median <= _MAX_MEDIAN_ERROR
                for chunk in verify_proofs_bytes(_states(verifier, request.prompt, turn.tokens), proofs, **_SETTINGS)
            ):
                return False
        return True

    return [passes(sample) for sample in samples]


@torch.no_grad()
def _states(scorer: Scorer, prompt: list[int], tokens: list[int]) -> list[Tensor]:
    """The prompt's states together, then one for each step of decoding."""
    [batch] = scorer.batches([ScoredSequence(prompt + tokens, range(1, len(prompt) + len(tokens)))], 0)
    states_TH = scorer.hidden_states(batch).hidden_RH.bfloat16()
    return [states_TH[: len(prompt)], *states_TH[len(prompt) :]]

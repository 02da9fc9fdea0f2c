"""An honest engine whose logits are off by as much as a real model's are in bfloat16, so that tiny runs have cuts."""

import torch

from commonweight.rollout.transformers_engine import TransformersEngine

NAME = "tests.rounding_engine:RoundingEngine"


class RoundingEngine(TransformersEngine):
    def _append_tokens(self, turns, logits_NV):
        super()._append_tokens(turns, logits_NV + 0.04 * (1000 * logits_NV).sin().to(torch.float32))

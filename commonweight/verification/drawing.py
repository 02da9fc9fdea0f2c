"""Short turns drawn by the verifier itself, in the way that a node draws them. Axes: T tokens, V vocabulary."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from commonweight.model.decoding import Method, Sequences, choose_method
from commonweight.rollout.interface import TurnRequest
from commonweight.rollout.sampling import gumbel_noise, sample
from commonweight.runtime.workers import raise_if_interrupted


class Drawn(NamedTuple):
    """`logits_TV` are on the CPU. A turn ends early at logits that are not finite."""

    tokens: list[int]
    logits_TV: Tensor


@torch.inference_mode()
def draw(model: PreTrainedModel, requests: list[TurnRequest], max_tokens: int) -> list[Drawn]:
    method = choose_method(model)
    batches = [requests] if requests and method is Method.PADDED else [[request] for request in requests]
    return [turn for batch in batches for turn in _draw_together(model, method, batch, max_tokens)]


def _draw_together(model: PreTrainedModel, method: Method, requests: list[TurnRequest], max_tokens: int) -> list[Drawn]:
    prompts = [request.prompt for request in requests]
    sequences = Sequences(model, method, prompts, max(map(len, prompts)) + max_tokens)
    tokens: list[list[int]] = [[] for _ in requests]
    logits: list[list[Tensor]] = [[] for _ in requests]
    running = list(range(len(requests)))
    for position in range(max_tokens):
        raise_if_interrupted()
        rows = []
        for row, (index, logits_1V) in enumerate(zip(running, sequences.next_logits().cpu().split(1), strict=True)):
            request = requests[index]
            noise_1K = gumbel_noise(request.seed, position, 1, logits_1V.shape[-1])
            token = int(sample(logits_1V, request.temperature, noise_1K))
            tokens[index].append(token)
            logits[index].append(logits_1V)
            if logits_1V.isfinite().all() and token not in request.stop and position + 1 < request.max_tokens:
                rows.append(row)
        if not (running := [running[row] for row in rows]):
            break
        sequences.extend(rows, [tokens[index][-1] for index in running])
    return [Drawn(turn, torch.cat(each)) for turn, each in zip(tokens, logits, strict=True)]

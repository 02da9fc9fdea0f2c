"""What the coordinator hands the trainer, and gets back. Importing this does not import torch."""

from msgspec import Struct


class TrainedTurn(Struct, frozen=True):
    """`start` is the index of the turn's first sampled token among its episode's tokens.

    `logprobs` are the verifier's, at the sampling temperature, one for each sampled token.
    """

    start: int
    logprobs: list[float]
    advantage: float


class TrainedEpisode(Struct, frozen=True):
    """Tokens outside `turns` (the prompt, tool results, stale turns) are read but not trained on."""

    tokens: list[int]
    turns: list[TrainedTurn]
    temperature: float


class Trace(Struct, frozen=True):
    """An example for the warm-up, of which only `completion` is trained on.

    `given` are the (start, end) spans of `completion` that the environment put in, which are only read.
    """

    prompt: list[int]
    completion: list[int]
    given: list[tuple[int, int]] = []


class StepReport(Struct, frozen=True):
    """`loss`, `entropy`, `clipped_share` and `kl` are means over the `tokens` trained on, before the update.

    `grad_norm` is measured before clipping. `kl` is from the starting policy, and 0 unless `kl_weight` is set.
    """

    loss: float
    grad_norm: float
    entropy: float
    clipped_share: float
    kl: float
    tokens: int
    seconds: float

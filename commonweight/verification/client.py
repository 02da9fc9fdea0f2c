"""What a replay finds. Importing this does not import torch."""

from msgspec import Struct

REPLAYER = "commonweight.verification.replay:Replayer"


class Replay(Struct, frozen=True):
    """One value for each token of a turn. Any of them is NaN where the model's own output was.

    `margins` say how far each token was from winning under the sampling rule. `logprobs` are at the sampling
    temperature, for the loss; `raw_logprobs` are at temperature 1, for the fingerprint.
    """

    margins: list[float]
    logprobs: list[float]
    raw_logprobs: list[float]

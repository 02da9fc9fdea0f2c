"""Samples before the real checks and standings, as the coordinator puts them."""

import math
import statistics
from collections.abc import Iterable

from benchmarks.bench import Sample, flat
from commonweight.protocol.envelope import sign
from commonweight.protocol.ids import Identity, content_id
from commonweight.protocol.messages import Context, Lease, Outcome, Result, Turn, TurnResult
from commonweight.protocol.thresholds import Thresholds
from commonweight.protocol.tokens import fingerprint, pack_tokens
from commonweight.rollout.interface import SampledTurn
from commonweight.verification.checks import Finding, check_replay, check_shape, kept_lengths
from commonweight.verification.standing import Standings

_IDENTITY = Identity.generate()
_ANY_ID = content_id(b"")
_ANY_VOCABULARY = 1 << 32  # each sample was replayed, so its ids are in range

NODE = _IDENTITY.peer_id


def finding_of(sample: Sample, thresholds: Thresholds) -> Finding:
    prompts = [Context(None, pack_tokens(request.prompt)) for request in sample.requests]
    turns = [Turn(index, each.seed, each.max_tokens, each.stop) for index, each in enumerate(sample.requests)]
    lease, result = Lease(0, NODE, _ANY_ID, _ANY_ID, 0, 1.0, 1, prompts, turns), _result(sample.turns)
    return check_shape(lease, result, _ANY_VOCABULARY) or check_replay(result, sample.replays, thresholds)


def settle(standings: Standings, sample: Sample, finding: Finding) -> Outcome:
    judged = standings.assess(NODE, finding)
    standings.record(NODE, judged, len(sample.turns))
    return judged.outcome


def keeps_an_altered_token(finding: Finding) -> bool:
    """Whether a token is used that is not the verifier's own draw."""
    kept = kept_lengths([len(replay.margins) for replay in finding.replays], finding.cuts)
    return any(any(replay.margins[:length]) for replay, length in zip(finding.replays, kept, strict=True))


def tokens_to_ban(samples: list[Sample], thresholds: Thresholds) -> int | None:
    """The median over which result comes first, each being sent at most once. None if there was mostly no ban."""
    sent = [(sample, finding_of(sample, thresholds)) for sample in samples]
    median = statistics.median_high(_until_ban(sent[first:] + sent[:first]) for first in range(len(sent)))
    return None if median == math.inf else int(median)


def joined(samples: list[Sample], size: int) -> list[Sample]:
    """The same turns in fewer, larger results."""
    parts = [samples[start : start + size] for start in range(0, len(samples), size)]
    return [Sample(*(flat([getattr(s, field) for s in part]) for field in Sample.__struct_fields__)) for part in parts]


def proof_bytes_per_token() -> float:
    """What a signed result of 8 turns of 64 tokens holds beyond their ids."""
    result = _result([SampledTurn([0] * 64, [0.0] * 64)] * 8)
    return (len(sign(_IDENTITY, _ANY_ID, result).raw) - sum(len(turn.tokens) for turn in result.turns)) / (8 * 64)


def _result(turns: list[SampledTurn]) -> Result:
    return Result(_ANY_ID, [TurnResult(pack_tokens(turn.tokens), fingerprint(turn.logprobs)) for turn in turns])


def _until_ban(sent: Iterable[tuple[Sample, Finding]]) -> float:
    standings, tokens = Standings({}), 0
    for sample, finding in sent:
        tokens += sample.tokens
        if settle(standings, sample, finding) is Outcome.REJECTED:
            return tokens
    return math.inf

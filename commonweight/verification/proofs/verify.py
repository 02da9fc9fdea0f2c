"""Replays the result in a proof, and compares what that shows with the recorded verdict."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING

from commonweight.errors import CommonweightError, ProtocolError
from commonweight.model.config import PolicyFiles, longest_turn, vocab_size
from commonweight.protocol import limits
from commonweight.protocol.ids import Cid
from commonweight.protocol.messages import WEIGHT_KINDS, Check, Outcome, Verdict
from commonweight.protocol.tokens import unpack_tokens
from commonweight.rollout.interface import TurnRequest
from commonweight.verification.checks import Finding, check_replay, check_shape
from commonweight.verification.proofs.file import OpenedProof

if TYPE_CHECKING:
    from commonweight.verification.replay import Replayer

# Returns the shards of a proof's policy, checked against their ids.
GetShards = Callable[[OpenedProof], list[Path]]


class Validity(StrEnum):
    """Whether the node's work is valid. It is not about the file: a genuine record of a forgery is `invalid`."""

    VALID = "valid"
    INVALID = "invalid"
    CANT_TELL = "can't tell"


@dataclass(frozen=True)
class Conclusion:
    """What a replay says of a proof. `agrees` is None unless it and the verdict each accept or reject the result."""

    validity: Validity
    reason: str
    checks: list[Check] = field(default_factory=list)
    agrees: bool | None = None


class ProofVerifier:
    """Replays proofs in this process. It keeps the last policy loaded, so sort proofs by policy."""

    def __init__(self, get_shards: GetShards) -> None:
        self._get_shards = get_shards
        self._replayer: Replayer | None = None
        self._loaded: Cid | None = None

    def verify(self, proof: OpenedProof) -> Conclusion:
        """Replay the proof's result. If that fails for any reason, the conclusion is "can't tell"."""
        try:
            finding = self._finding(proof)
        except (CommonweightError, OSError) as error:
            return Conclusion(Validity.CANT_TELL, str(error).rstrip("."))
        except Exception as error:  # a model built from a stranger's config can fail in any way
            return Conclusion(Validity.CANT_TELL, f"The replay failed with {type(error).__name__}: {error}"[:500])
        return _compare(finding, proof.verdict)

    def _finding(self, proof: OpenedProof) -> Finding:
        requests, result = _requests(proof), proof.result.message
        if rejection := check_shape(proof.lease, result, vocab_size(proof.policy.message.config)):
            return rejection
        replays = self._load(proof).replay(requests, [unpack_tokens(turn.tokens) for turn in result.turns])
        return check_replay(result, replays, proof.terms.thresholds)

    def _load(self, proof: OpenedProof) -> "Replayer":
        if self._replayer is None or self._loaded != proof.policy.id:
            self._loaded = None
            shards = self._get_shards(proof)
            from commonweight.verification.replay import Replayer  # torch takes seconds to import

            self._replayer = Replayer("auto", "auto", None)
            self._replayer.load(PolicyFiles(proof.policy.message.config, shards))
            self._loaded = proof.policy.id
        return self._replayer


def _requests(proof: OpenedProof) -> list[TurnRequest]:
    """Return the lease's turns as requests. Raises for a lease or a model that a node would have refused."""
    lease, manifest = proof.lease, proof.policy.message
    if manifest.kind not in WEIGHT_KINDS:
        raise CommonweightError(f"The weights are of kind {manifest.kind!r}; upgrade Commonweight.")
    requests = [
        TurnRequest(proof.prompts[turn.prompt], turn.seed, lease.temperature, turn.max_tokens, turn.stop, turn.start)
        for turn in lease.turns
    ]
    sizes = [len(request.prompt) + request.max_tokens for request in requests]
    longest = longest_turn(manifest.config)
    if max(sizes) > longest or sum(sizes) > limits.MAX_LEASE_TOKENS:
        raise ProtocolError("The lease has more tokens than the model or the protocol allows.")
    if max(map(max, proof.prompts)) >= vocab_size(manifest.config):
        raise ProtocolError("A prompt has token ids outside the model's vocabulary.")
    return requests


def _compare(finding: Finding, recorded: Verdict) -> Conclusion:
    if finding.outcome not in (Outcome.ACCEPTED, Outcome.REJECTED):
        return Conclusion(Validity.CANT_TELL, f"The replay is {finding.outcome}: {finding.reason}", finding.checks)
    # A node can also fail on its history, of which one result shows nothing.
    repeated = {check.name for check in finding.checks}
    others = [check.name for check in recorded.checks if not check.passed and check.name not in repeated]
    if finding.outcome is Outcome.ACCEPTED and recorded.outcome is not Outcome.ACCEPTED and others:
        reason = f"The result passes by itself, but failed checks that one proof can't repeat: {', '.join(others)}"
        return Conclusion(Validity.CANT_TELL, reason, finding.checks)
    validity = Validity.VALID if finding.outcome is Outcome.ACCEPTED else Validity.INVALID
    agrees = finding.outcome is recorded.outcome if recorded.outcome in (Outcome.ACCEPTED, Outcome.REJECTED) else None
    return Conclusion(validity, finding.reason, finding.checks, agrees)

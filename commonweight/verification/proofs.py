"""A result with everything that a person needs to see why it got its verdict."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from msgspec import Struct

from commonweight.errors import UsageError
from commonweight.ledger.reader import LedgerReader
from commonweight.protocol.ids import CID_TEXT_PREFIX, Cid, PeerId
from commonweight.protocol.messages import Check, Lease, Manifest, Outcome, Result, Terms, Verdict
from commonweight.protocol.tokens import unpack_tokens


class ProofSummary(Struct, frozen=True):
    id: Cid
    node: PeerId
    outcome: Outcome
    reason: str


class ProvenTurn(Struct, frozen=True):
    """`margins` is empty if the result was not replayed."""

    prompt: list[int]
    seed: str
    tokens: list[int]
    margins: list[float]
    finish_reason: str


class Proof(ProofSummary, frozen=True):
    lease: Cid
    policy: Cid
    step: int
    temperature: float
    credit: int
    margin_threshold: float
    checks: list[Check]
    turns: list[ProvenTurn]


def list_proofs(ledger: LedgerReader) -> Iterator[ProofSummary]:
    for result, lease in ledger.results():
        verdict = _verdict(ledger, lease)
        yield ProofSummary(result, verdict.node, verdict.outcome, verdict.reason)


def find_result(ledger: LedgerReader, name: str) -> tuple[Cid, Cid]:
    """(result, lease). `name` is a result's id, or enough of its start, with or without the part that all ids share."""
    prefix = CID_TEXT_PREFIX + name.strip().lower().removeprefix(CID_TEXT_PREFIX)
    matches = list(islice(ledger.results(prefix), 2))
    if not matches:
        raise UsageError(f"No result has an id that starts with {name}; `commonweight proof list` shows them all.")
    if len(matches) > 1:
        raise UsageError(f"Several results have an id that starts with {name}; give more of it.")
    return matches[0]


def find_proof(ledger: LedgerReader, name: str) -> Proof:
    result_id, lease_id = find_result(ledger, name)
    lease, verdict = ledger.message(lease_id, Lease).message, _verdict(ledger, lease_id)
    return Proof(
        id=result_id,
        node=verdict.node,
        outcome=verdict.outcome,
        reason=verdict.reason,
        lease=lease_id,
        policy=lease.policy,
        step=ledger.message(lease.policy, Manifest).message.step,
        temperature=lease.temperature,
        credit=verdict.credit,
        margin_threshold=ledger.message(lease.terms, Terms).message.thresholds.margin,
        checks=verdict.checks,
        turns=list(_turns(ledger, lease, ledger.message(result_id, Result).message, verdict)),
    )


def _verdict(ledger: LedgerReader, lease: Cid) -> Verdict:
    verdict = ledger.verdict_on(lease)
    assert verdict, "only results with a verdict are listed"
    return verdict.message


def _turns(ledger: LedgerReader, lease: Lease, result: Result, verdict: Verdict) -> Iterator[ProvenTurn]:
    margins = iter(np.frombuffer(ledger.data(verdict.margins), "<f4").tolist() if verdict.margins else [])
    # A rejected result may have too few turns, or half a token.
    for turn, answer in zip(lease.turns, result.turns, strict=False):
        tokens = unpack_tokens(answer.tokens[: len(answer.tokens) // 4 * 4])
        yield ProvenTurn(
            prompt=ledger.tokens_of(lease.prompts[turn.prompt]),
            seed=turn.seed.hex(),
            tokens=tokens,
            margins=list(islice(margins, len(tokens))),
            finish_reason="stop" if tokens and tokens[-1] in turn.stop else "length",
        )

import shutil
import sqlite3
from contextlib import closing

import pytest
from msgspec.structs import replace

from commonweight.errors import CommonweightError, ProtocolError
from commonweight.ledger.reader import read_ledger
from commonweight.ledger.receipts import RECEIPTS_NAME, ForkError, Receipts
from commonweight.ledger.records import Failure
from commonweight.protocol import limits, merkle
from commonweight.protocol.envelope import verify
from commonweight.protocol.ids import content_id
from commonweight.protocol.messages import Check, Head, Offer, Receipt, Received, Turn, Verdict
from commonweight.verification.proofs.file import open_proof


@pytest.fixture
def home(toy, tmp_path):
    (tmp_path / "home").mkdir()
    shutil.copy(toy.home / RECEIPTS_NAME, tmp_path / "home")
    return tmp_path / "home"


def receipts_in(home, toy):
    return closing(Receipts(home, toy.node.peer_id, toy.signer.run))


def rows(home, query):
    with closing(sqlite3.connect(home / RECEIPTS_NAME)) as database:
        return database.execute(query).fetchall()


def test_each_verdict_is_kept_with_its_proof_under_a_head_that_survived_the_crash(toy):
    for home in (toy.home, toy.base / "forger"):
        kept = rows(home, "SELECT verdict, position, path, head FROM leases WHERE outcome NOT NULL")
        assert kept and not rows(home, "SELECT * FROM forks")
        with read_ledger(toy.run) as ledger:
            for verdict, position, path, raw in kept:
                head = verify(raw, toy.signer.run, toy.signer.identity.peer_id, Head).message
                leaf = merkle.entry_hash("Verdict", content_id(verdict))
                assert merkle.is_included(leaf, position, path, head.size, head.root)
                assert head.root == merkle.root(head.size, ledger.subtree)
    assert not rows(toy.home, "SELECT * FROM leases WHERE outcome IS NULL")


def test_sending_twice_gives_one_receipt_and_one_credit(toy):
    assert toy.sent_by_its_node.as_signed == toy.sent_by_its_node.signed_anew == Received(toy.resent.id)
    assert len(toy.sent_by_its_node.receipts) == 1
    with read_ledger(toy.run) as ledger:
        assert sum(verdict.message.result == toy.resent.id for verdict in ledger.messages(Verdict)) == 1


def test_the_same_work_under_another_key_or_run_is_refused(toy):
    thief = toy.sent_by_another
    for answer in (thief.as_signed, thief.signed_anew, toy.sent_by_its_node.other_run):
        assert isinstance(answer, CommonweightError)
    assert not thief.receipts


@pytest.mark.parametrize("growth", [-5, 0, 5])
def test_a_fork_is_reported_after_a_restart_with_both_heads_kept(toy, cli, home, growth):
    [(kept,)] = rows(home, "SELECT head FROM heads")
    with receipts_in(home, toy) as receipts:
        other, size = merkle.Frontier(), receipts.log_size + growth
        stored = [other.append(merkle.leaf_hash(b"rewritten")) for _ in range(size)]
        proof = merkle.consistency_proof(receipts.log_size, size, lambda k, i: stored[((i + 1) << k) - 1][k])
        head = toy.signer.sign(Head(size, other.root()))
        with pytest.raises(ForkError, match="has forked"):
            receipts.add_head(head, proof)
    assert rows(home, "SELECT kept, offered FROM forks") == [(kept, head.raw)]
    assert "rewritten its log" in cli("status", home)[1]


def test_a_verdict_is_kept_only_with_a_true_receipt(toy, home, ledger):
    ledger.add_group(Failure("extra", ""))
    ledger.seal(toy.signer.sign)
    lease, size = toy.resent.message.lease, ledger.size()
    receipt = ledger.receipt(ledger.verdict_position(lease, toy.node.peer_id), size)
    with receipts_in(home, toy) as receipts:
        receipts.add_head(ledger.last_head(), merkle.consistency_proof(receipts.log_size, size, ledger.subtree))
        receipts.add_verdict(ledger.verdict_on(lease), receipt)
        with pytest.raises(ProtocolError):
            receipts.add_verdict(toy.signer.sign(replace(ledger.verdict_on(lease).message, credit=10**6)), receipt)


def test_the_largest_offer_fits_a_reply(toy):
    evidence, sign = open_proof(toy.old_proof.read_bytes()), toy.signer.sign
    text = "\N{GRINNING FACE}" * limits.MAX_TEXT_CHARACTERS
    verdict = sign(replace(evidence.verdict, reason=text, checks=[Check(text[:200], 0.1, 0.1)] * 64))
    assert len(verdict.raw) <= limits.MAX_VERDICT_BYTES
    prompt = replace(evidence.lease.prompts[0], tokens=bytes(4 * limits.MAX_OFFER_TOKENS // limits.MAX_OFFER_TURNS))
    turn = Turn(0, bytes(32), 1, [2**32 - 1] * limits.MAX_STOP_IDS)
    leases = [sign(replace(evidence.lease, prompts=[prompt], turns=[turn])).raw] * limits.MAX_OFFER_TURNS
    path = bytes(limits.MAX_PATH_BYTES)
    receipts = [Receipt(bytes(limits.MAX_VERDICT_BYTES), 2**52, path)] * limits.MAX_OFFER_RECEIPTS
    policies = [evidence.policy.id] * limits.MAX_POLICIES
    offer = Offer(evidence.lease.terms, policies, leases, receipts, text, bytes(limits.MAX_HEAD_BYTES), path)
    assert len(sign(offer).raw) <= limits.MAX_REPLY_BYTES

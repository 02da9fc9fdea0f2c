"""One real run with a node whose rounding decides near-ties the other way, and a node that the operator trusts."""

import dataclasses
import shutil
from contextlib import closing
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from commonweight.coordinator.folder import RunFolder
from commonweight.errors import ProtocolError
from commonweight.ledger.reader import read_ledger
from commonweight.ledger.records import Assignment, Group, Step
from commonweight.ledger.status import run_status
from commonweight.ledger.writer import Ledger
from commonweight.model.config import PolicyFiles
from commonweight.protocol.envelope import sign
from commonweight.protocol.invite import Invite
from commonweight.protocol.messages import Cut, Lease, Manifest, Result, Verdict
from commonweight.protocol.tokens import unpack_tokens
from commonweight.rollout.interface import EngineSettings, TurnRequest
from commonweight.rollout.transformers_engine import TransformersEngine
from commonweight.swarm.home import load_identity
from commonweight.verification.proofs.explain import episode_turns
from commonweight.verification.proofs.file import make_proof, open_proof
from commonweight.verification.proofs.verify import ProofVerifier, Validity
from commonweight.weights.history import rebuild_in
from commonweight.weights.store import Store
from tests import rounding_engine
from tests.audit.conftest import audit
from tests.commands import wait_until
from tests.life import Life

TEMPERATURE = 0.8


def verdicts(folder):
    with read_ledger(folder) as ledger:
        return [each.message for each in ledger.messages(Verdict)]


def trained_groups(ledger):
    cids = [cid for step in ledger.records(Step) for cid in step.groups]
    return [msgspec.json.decode(ledger.data(cid), type=Group) for cid in cids]


def has_trained_on_rests(folder):
    with read_ledger(folder) as ledger:
        return sum(bool(episode.rests) for group in trained_groups(ledger) for episode in group.episodes) >= 5


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    base = tmp_path_factory.mktemp("cuts")
    (base / "home").mkdir()
    ours = load_identity(base / "home" / "node.key").peer_id
    settings = ["verification.precision=bfloat16", f'verification.trusted_nodes=["{ours}"]']
    with Life(base, *settings, f"sampling.temperature={TEMPERATURE}") as life:
        coordinator = life.start("coordinator")
        life.start("rounding", life.invite, base / "rounding", rounding_engine.NAME, module="commonweight.demo.forger")
        wait_until(life.policy, coordinator)
        wait_until(lambda: has_trained_on_rests(life.run), *life.daemons.values())
        life.start("node")
        wait_until(lambda: any(each.trusted for each in verdicts(life.run)), *life.daemons.values())
        life.wait_for_steps(3)
        coordinator.terminate()
        assert coordinator.wait() == 0
    signer = RunFolder(life.run).signer(Invite.parse(life.invite).run)
    return SimpleNamespace(folder=life.run, ours=ours, signer=signer, theirs=load_identity(base / "rounding/node.key"))


@pytest.fixture
def judge(run, tmp_path):
    return ProofVerifier(lambda proof: rebuild_in(tmp_path, proof.policy.message, Store(run.folder))).verify


def proof_where(run, suits):
    with read_ledger(run.folder) as ledger:
        return open_proof(make_proof(ledger, next(v for v in verdicts(run.folder) if suits(v)).lease).encode())


def test_a_turn_that_was_cut_ends_as_the_seed_and_the_policy_alone_would_have_it(run, tmp_path):
    engine, compared = TransformersEngine(EngineSettings("float32", "cpu")), 0
    with read_ledger(run.folder) as ledger:
        for episode in (each for group in trained_groups(ledger) for each in group.episodes if each.rests):
            leases = [(ledger.message(cid, Lease).message, index) for cid, index in episode.segments[0]]
            assert len({lease.turns[index].seed for lease, index in leases}) == 1
            if len({lease.policy for lease, _ in leases}) == 1:
                (lease, index), [scored] = leases[0], episode_turns(ledger, episode)
                manifest, turn = ledger.message(lease.policy, Manifest).message, lease.turns[index]
                engine.load(PolicyFiles(manifest.config, rebuild_in(tmp_path, manifest, Store(run.folder))))
                [exact] = engine.generate(
                    [TurnRequest(scored.given, turn.seed, TEMPERATURE, turn.max_tokens, turn.stop)]
                )
                assert scored.tokens == exact.tokens and scored.drawn
                compared += 1
    assert compared >= 5


def test_no_result_is_refused_and_only_kept_tokens_earn_credit(run):
    outcomes = run_status(run.folder).outcomes
    assert outcomes["rejected"] == outcomes["doubtful"] == 0
    proof = proof_where(run, lambda verdict: verdict.cuts)
    lengths = [len(unpack_tokens(turn.tokens)) for turn in proof.result.message.turns]
    assert proof.verdict.credit == sum(lengths) - sum(lengths[cut.turn] - cut.kept for cut in proof.verdict.cuts)


def test_the_audit_passes_and_says_what_was_taken_on_trust(run, cli):
    status, report = cli("audit", run.folder, "--replay", 30, "--json")
    assert status == 0 and report["replays"]["valid"] == sum(report["replays"].values()) > 0
    tokens = report["accepted_tokens"]
    assert 0 < tokens["trusted_share"] == pytest.approx(1 - tokens["replayed_share"])
    assert [node["id"] for node in report["nodes"] if node["trusted"]] == [run.ours]
    assert "trusted by the operator" in cli("audit", run.folder)[1]
    assert [peer["id"] for peer in cli("peers", "list", run.folder, "--json")[1] if peer["trusted"]] == [run.ours]


def test_a_sample_of_a_trusted_nodes_results_is_replayed_and_the_others_can_be(run, judge, cli):
    accepted = [each for each in verdicts(run.folder) if each.node == run.ours and each.credit]
    assert {(each.trusted, each.margins is None) for each in accepted} == {(True, True), (False, False)}
    proof = proof_where(run, lambda verdict: verdict.trusted)
    assert (judge(proof).validity, judge(proof).agrees) == (Validity.VALID, True)
    assert "not replayed" in cli("proof", "show", run.folder, proof.result.id)[1]


def test_a_proof_shows_its_cuts_and_is_valid_only_with_the_right_ones(run, judge, cli):
    proof = proof_where(run, lambda verdict: len(verdict.cuts) == 1 and verdict.checks[0].value > 0.01)
    assert (judge(proof).validity, judge(proof).agrees) == (Validity.VALID, True)
    assert "where the verifier drew" in cli("proof", "show", run.folder, proof.result.id)[1]

    def judged_with(*cuts):
        return judge(dataclasses.replace(proof, verdict=replace(proof.verdict, cuts=list(cuts))))

    [cut] = proof.verdict.cuts
    assert "further off than rounding explains" in judged_with().reason
    other = (cut.turn + 1) % len(proof.lease.turns)
    if other != cut.turn:
        needless = Cut(other, 0, unpack_tokens(proof.result.message.turns[other].tokens)[0])
        assert "cut at a token that was right" in judged_with(cut, needless).reason
    others = [judged_with(replace(cut, token=token)) for token in (*range(12), 999) if token != cut.token]
    assert all(each.validity is not Validity.VALID for each in others) and others[-1].agrees is False


def add_work(run, ledger, **changes):
    """As an operator with the keys could: the rounding node's cut result once more, with a verdict of its choosing."""
    verdict = next(each for each in verdicts(run.folder) if each.cuts and each.node != run.ours)
    lease = run.signer.sign(replace(ledger.message(verdict.lease, Lease).message, number=ledger.lease_count()))
    lease = run.signer.sign(replace(lease.message, policy=ledger.last_message(Manifest).id))
    ledger.add_lease(lease, Assignment(lease.id, "extra", []), [])
    result = sign(run.theirs, run.signer.run, replace(ledger.message(verdict.result, Result).message, lease=lease.id))
    ledger.add_result(result)
    ledger.add_verdict(run.signer.sign(replace(verdict, lease=lease.id, result=result.id, **changes)), None)
    ledger.seal(run.signer.sign)
    return lease.id


@pytest.mark.parametrize(
    ("changes", "fault"),
    [({"trusted": True}, "trusts a node"), ({"cuts": [Cut(0, 999, 1)]}, "cuts don't fit the result")],
)
def test_an_operator_can_neither_trust_a_stranger_nor_make_up_cuts(run, tmp_path, changes, fault):
    copy = shutil.copytree(run.folder, tmp_path / "run")
    with closing(Ledger(copy)) as ledger:
        lease = add_work(run, ledger, **changes)
        with pytest.raises(ProtocolError, match=fault):
            open_proof(make_proof(ledger, lease).encode())
    assert any(fault in finding.detail for finding in audit(copy).findings)


@pytest.mark.parametrize(
    ("rearrange", "fault"),
    [
        (lambda episode: replace(episode, turns=episode.rests[0][:1], rests={0: episode.turns}), "does not go on from"),
        (lambda episode: replace(episode, rests={}), "lacks its rest"),
    ],
)
def test_the_audit_finds_segments_that_do_not_make_a_turn(run, monkeypatch, rearrange, fault):
    decode = msgspec.json.decode

    def decode_rearranged(data, type):
        record = decode(data, type=type)
        if type is not Group:
            return record
        return replace(record, episodes=[rearrange(each) if each.rests else each for each in record.episodes])

    monkeypatch.setattr(msgspec.json, "decode", decode_rearranged)
    assert any(fault in finding.detail for finding in audit(run.folder).findings)

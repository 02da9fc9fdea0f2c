import dataclasses
import json
import re

import pytest
from msgspec.structs import replace

from commonweight.errors import ProtocolError
from commonweight.ledger.reader import read_ledger
from commonweight.ledger.records import Assignment
from commonweight.protocol import limits
from commonweight.protocol.envelope import sign
from commonweight.protocol.invite import Invite
from commonweight.protocol.messages import Check, Context, Outcome
from commonweight.protocol.tokens import pack_tokens
from commonweight.verification.proofs.file import make_proof, open_proof
from commonweight.verification.proofs.verify import ProofVerifier, Validity
from commonweight.weights.history import rebuild_in
from commonweight.weights.store import Store


@pytest.fixture
def evidence(toy):
    return open_proof(toy.old_proof.read_bytes())


@pytest.fixture
def judge(toy, tmp_path):
    return ProofVerifier(lambda evidence: rebuild_in(tmp_path, evidence.policy.message, Store(toy.run))).verify


def with_message(signed, **changes):
    return dataclasses.replace(signed, message=replace(signed.message, **changes))


def test_an_honest_result_is_valid_on_a_rebuilt_policy(toy, cli):
    status, answer = cli("proof", "verify", toy.old_proof, "--weights", toy.run, "--json")
    assert (status, answer["validity"], answer["agrees"], answer["node"]) == (0, "valid", True, toy.node.peer_id)
    assert toy.old_proof.stat().st_size < 8000


def test_the_swarm_gives_a_policy_whose_shards_were_pruned(toy):
    assert toy.verified_from_swarm["validity"] == "valid"


def test_a_home_serves_only_for_the_policy_that_it_holds(toy, cli, tmp_path):
    last = [proof for proof in cli("proof", "list", toy.run, "--json")[1] if proof["outcome"] == "accepted"][-1]
    assert cli("proof", "export", toy.run, last["id"][:20], tmp_path / "proof")[0] == 0
    assert cli("proof", "verify", tmp_path / "proof", "--weights", toy.home)[0] == 0
    other_run = replace(Invite.parse(toy.invite), nonce=bytes(16))
    for weights in (tmp_path, other_run):
        status, text = cli("proof", "verify", toy.old_proof, "--weights", weights)
        assert status == 1 and text.startswith("can't tell: ")


def test_a_forged_result_is_invalid_and_its_verdict_names_check_value_and_threshold(toy, cli, tmp_path):
    forged = next(proof for proof in cli("proof", "list", toy.run, "--json")[1] if proof["outcome"] == "rejected")
    checks = cli("proof", "show", toy.run, forged["id"], "--json")[1]["checks"]
    assert any(check["name"] and check["value"] > check["threshold"] for check in checks)
    assert re.search(r"«\S+ [\d.e-]+!»", cli("proof", "show", toy.run, forged["id"])[1])
    cli("proof", "export", toy.run, forged["id"], tmp_path / "proof")
    status, text = cli("proof", "verify", tmp_path / "proof", "--weights", toy.run)
    assert status == 1 and text.startswith("invalid: ")
    assert re.search("fails these checks: .*margin", text) and "agrees with the recorded verdict, rejected" in text


def test_changing_any_byte_is_noticed(toy, ledger, evidence):
    # A late turn of an episode, so that the file has contexts too.
    oldest = Context(None, pack_tokens([5]))
    parent = Context(oldest.id, pack_tokens([6]))
    prompts = [Context(parent.id, pack_tokens([7]))]
    turns = [replace(evidence.lease.turns[0], prompt=0)]
    lease = toy.signer.sign(replace(evidence.lease, number=ledger.lease_count(), prompts=prompts, turns=turns))
    answers = evidence.result.message.turns[:1]
    result = sign(toy.node, evidence.run, replace(evidence.result.message, lease=lease.id, turns=answers))
    ledger.add_lease(lease, Assignment(lease.id, "extra", []), [oldest, parent])
    ledger.add_result(result)
    ledger.add_verdict(toy.signer.sign(replace(evidence.verdict, lease=lease.id, result=result.id)), None)
    ledger.seal(toy.signer.sign)
    file = make_proof(ledger, lease.id)
    data = file.encode()
    assert open_proof(data).prompts == [[5, 6, 7]]

    flipped = (data[:at] + bytes([byte ^ 1 << at % 8]) + data[at + 1 :] for at, byte in enumerate(data))
    padded = replace(file, contexts=[*file.contexts, prompts[0]]).encode()
    for changed in (*flipped, data[:-1], data + b"\0", padded, b""):
        with pytest.raises(ProtocolError):
            open_proof(changed)


@pytest.mark.parametrize("part", ["manifest", "lease", "result", "verdict", "position", "path"])
def test_a_genuine_part_of_another_proof_does_not_fit(toy, part):
    with read_ledger(toy.run) as ledger:
        (_, first), *_, (_, last) = ledger.results()
        one, other = make_proof(ledger, first), make_proof(ledger, last)
    with pytest.raises(ProtocolError):
        open_proof(replace(one, **{part: getattr(other, part)}).encode())


def test_a_file_that_is_no_proof_blames_no_node(toy, cli, tmp_path):
    file = tmp_path / "file"
    file.write_bytes(toy.old_proof.read_bytes().ljust(limits.MAX_PROOF_FILE_BYTES + 1))
    status, answer = cli("proof", "verify", file, "--weights", toy.run, "--json")
    assert (status, answer["validity"], answer["genuine"], answer["node"]) == (1, "invalid", False, None)
    assert "16 MiB" in answer["reason"]
    assert cli("proof", "verify", tmp_path / "absent", "--weights", toy.run)[0] == 2
    assert cli("proof", "verify", file, "--weights", tmp_path / "absent")[0] == 2
    file.write_text("someone's notes")
    assert cli("proof", "export", toy.run, toy.resent.id, file)[0] == 2


def test_a_wrong_model_fails(toy, evidence, tmp_path):
    with read_ledger(toy.run) as ledger:
        untrained = ledger.policy_at(0).message
    judgement = ProofVerifier(lambda _: rebuild_in(tmp_path, untrained, Store(toy.run))).verify(evidence)
    assert (judgement.validity, judgement.agrees) == (Validity.INVALID, False)


def test_the_same_work_fails_under_another_lease(evidence, judge):
    turns = [replace(turn, seed=turn.seed[::-1]) for turn in evidence.lease.turns]
    assert judge(dataclasses.replace(evidence, lease=replace(evidence.lease, turns=turns))).validity is Validity.INVALID


def test_a_verdict_that_rests_on_history_cannot_be_told(evidence, judge):
    verdict = replace(evidence.verdict, outcome=Outcome.REJECTED, checks=[Check("its history", 2, 1)])
    judgement = judge(dataclasses.replace(evidence, verdict=verdict))
    assert judgement.validity is Validity.CANT_TELL and "its history" in judgement.reason


def test_an_unjust_rejection_is_shown_up(evidence, judge):
    checks = [replace(check, value=1e9) for check in judge(evidence).checks]
    verdict = replace(evidence.verdict, outcome=Outcome.REJECTED, checks=checks)
    judgement = judge(dataclasses.replace(evidence, verdict=verdict))
    assert (judgement.validity, judgement.agrees) == (Validity.VALID, False)


@pytest.mark.parametrize(
    "settings",
    [
        {"auto_map": {"AutoModel": "evil.Model"}},
        {"num_hidden_layers": 10**6},
        {"hidden_size": 2**30},
        {"model_type": 1},
    ],
)
def test_a_hostile_config_is_refused(evidence, judge, settings):
    policy = with_message(evidence.policy, config=json.dumps(json.loads(evidence.policy.message.config) | settings))
    assert judge(dataclasses.replace(evidence, policy=policy)).validity is Validity.CANT_TELL

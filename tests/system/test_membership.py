"""An invite-only run in float16, whose operator lets nodes in and out while it trains."""

import asyncio

import pytest

from commonweight.errors import CommonweightError
from commonweight.ledger.reader import read_ledger
from commonweight.node.daemon import KEY_NAME, NodeSettings, volunteer
from commonweight.protocol.invite import Invite
from commonweight.protocol.messages import Lease, Terms
from commonweight.swarm.home import load_identity
from tests.commands import Daemon, commonweight, report, wait_until
from tests.toy import write_toy_inputs

SETTINGS = [
    "steps=100000",
    "sampling.temperature=0.5",
    "train.learning_rate=1e-4",
    "verification.precision=float16",
    "verification.invite_only=true",
    "verification.calibrate_every=2",
]


def test_the_operator_decides_who_takes_part_and_a_faulty_node_finds_out_for_itself(tmp_path):
    run, home, faulty = tmp_path / "run", tmp_path / "home", tmp_path / "faulty"
    node, faulty_node = (load_identity(folder / KEY_NAME).peer_id for folder in (home, faulty))

    def peers():
        return {peer["id"]: peer for peer in report("peers", "list", run)}

    settings = [f"--set={setting}" for setting in SETTINGS]
    # With smaller weights, float16's rounding would pass even the thresholds of float32.
    config = write_toy_inputs(tmp_path, initializer_range=0.25)
    with Daemon(tmp_path / "run.log", "run", config, "--dir", run, *settings) as operator:
        invite = operator.first_line()
        joining = ["node", invite, "--home", home, "--device", "cpu"]
        with Daemon(tmp_path / "node.log", *joining, module="tests.half_precision_node") as honest:
            assert commonweight("peers", "allow", run, faulty_node).returncode == 0
            engine = "commonweight.demo.forging_engine:ForgingEngine"
            with pytest.raises(CommonweightError, match="This set-up would fail verification"):
                asyncio.run(volunteer(Invite.parse(invite), NodeSettings(faulty, "cpu", engine=engine)))
            assert not peers()[faulty_node]["banned"] and not any(peers()[faulty_node]["outcomes"].values())

            honest.wait_for_log(f"to allow node {node}")
            assert list((home / "store").iterdir()) == []
            assert commonweight("peers", "allow", run, node).returncode == 0
            honest.wait_for_log("passed its test")
            assert "on cpu in float16" in honest.log
            wait_until(
                lambda: operator.log.count("Calibrated step") >= 3 and peers()[node]["standing"] == "established"
            )

            assert commonweight("peers", "ban", run, node).returncode == 0
            assert honest.wait() == 1 and "the operator banned it" in honest.log
        assert peers()[node]["outcomes"]["doubtful"] == peers()[node]["outcomes"]["rejected"] == 0
        operator.terminate()
        assert operator.wait() == 0

    audited = report("audit", run)
    assert audited["ok"] and [each["id"] for each in audited["nodes"] if each["steps_touched"]] == [node]
    assert commonweight("peers", "unban", run, node).returncode == 0
    assert (peers()[node]["standing"], peers()[node]["credit"]) == ("probation", report("status", home)["credit"])
    assert report("audit", run)["unproven_entries"] == 0
    with read_ledger(run) as ledger:
        *_, uncalibrated = ledger.messages(Terms)
        assert ledger.last_message(Terms).message.thresholds.margin > uncalibrated.message.thresholds.margin
        assert all(lease.message.terms != uncalibrated.id for lease in ledger.messages(Lease))

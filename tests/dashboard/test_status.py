"""What `status` says of a made-up run."""

from argparse import Namespace
from contextlib import closing

from benchmarks.dashboard_rig import Scribe
from commonweight.cli.status import status
from commonweight.ledger.status import run_status
from tests.dashboard.runs import busy


def test_status_weighs_each_steps_shares_by_its_length(run, capsys):
    status(Namespace(folder=run.folder, json=False))
    assert "trainer 25%, verifiers 100%, nodes 50%" in capsys.readouterr().out
    status(Namespace(folder=run.folder, json=True))
    assert '"busy":{"trainer":0.25,"verifiers":1.0,"nodes":0.5}' in capsys.readouterr().out.replace(" ", "")


def test_shares_follow_the_last_steps_and_pass_over_those_that_have_none(tmp_path):
    scribe = Scribe(tmp_path, steps=20)
    with closing(scribe.ledger):
        scribe.step([], {})
        assert run_status(tmp_path).busy == {}
        scribe.step([], busy(1000, 1, 0, 0))
        assert run_status(tmp_path).busy == {"trainer": 1, "verifiers": 0, "nodes": 0}
        for _ in range(10):
            scribe.step([], busy(1, 0, 0, 1))
        assert run_status(tmp_path).busy == {"trainer": 0, "verifiers": 0, "nodes": 1}

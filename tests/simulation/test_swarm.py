"""The real coordinator and ledger among simulated nodes. A failure names its seed."""

import os

import pytest

from benchmarks.simulation.swarm import Phase, Scale, simulate
from commonweight.ledger.reader import read_ledger
from commonweight.verification.audit.report import audit_ledger
from commonweight.weights.store import Store

FIRST, LAST = map(int, os.environ.get("SIMULATION_SEEDS", "1-3").split("-"))
FAULTS = {"cheating": 0.2, "leaving_each_minute": 0.1}


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1), ids=lambda seed: f"seed-{seed}")
def test_a_thousand_nodes_keep_the_rules_through_faults_and_go_on_after_them(tmp_path, seed):
    downloading = Phase(60, cheating=FAULTS["cheating"])  # a cheat can't forge before it has the weights
    phases = [downloading, Phase(150, hoarders=200, cut_off=0.3, **FAULTS), Phase(40, cut_off=1), Phase(100)]
    history = simulate(tmp_path, seed, Scale(nodes=1000, groups_per_step=12, step_s=2), phases)
    assert history.forged_and_trained == history.honest_and_banned == 0
    _, through_faults, _, after_them = history.steps
    assert history.cheats_banned and through_faults and after_them
    # The audit's own books: one outcome for each lease, and only accepted, fresh groups trained on, each once.
    with read_ledger(tmp_path) as ledger:
        report = audit_ledger(ledger, Store(tmp_path))
    assert report.findings == [] and report.open_leases == 0 and report.outcomes["lost"]


def test_a_seed_decides_the_whole_log_and_cheats_are_caught(tmp_path):
    def log_of(name, seed):
        (tmp_path / name).mkdir()
        history = simulate(tmp_path / name, seed, Scale(20, 4, 2), [Phase(400, hoarders=4, **FAULTS)])
        assert history.cheats_banned and history.steps[0] and not history.forged_and_trained
        with read_ledger(tmp_path / name) as ledger:
            return ledger.last_head().message.root

    assert log_of("first", 1) == log_of("again", 1) != log_of("other", 2)

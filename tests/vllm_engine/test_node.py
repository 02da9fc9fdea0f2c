from commonweight.ledger.reader import read_ledger
from tests.life import Life


def test_a_node_with_vllm_earns_credit_across_policies(use_vllm, tmp_path):
    settings = ["steps=3", "train.max_lag=0", "sampling.group_size=4", "train.groups_per_step=2"]
    with Life(tmp_path, *settings, hidden_size=128) as life:
        coordinator = life.start("coordinator")
        use_vllm("first")
        node = life.start("node", "node", life.invite, "--home", life.home, "--engine", "vllm")
        assert (node.wait(), coordinator.wait()) == (0, 0)
        assert "with the vllm engine on cpu in float32, as --engine asks for it" in node.log
        assert "A lease ended as" not in node.log
    with read_ledger(life.run) as ledger:
        [summary] = ledger.nodes()
        assert summary.credit > 0
        assert ledger.policy_at(3)

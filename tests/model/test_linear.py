import copy

import pytest
import torch

from commonweight.model import linear

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")


@pytest.mark.parametrize("rows", [1, 16, 50])
@pytest.mark.parametrize("frozen", [False, True])
def test_onednn_gives_pytorchs_own_outputs_and_gradients(rows, frozen, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    torch.manual_seed(0)
    plain = torch.nn.Linear(256, 320)
    plain.weight.requires_grad_(not frozen)
    fast = copy.deepcopy(plain)
    linear.use_onednn(fast)
    assert type(fast) is not torch.nn.Linear
    inputs, found = torch.randn(2, rows, 256), []
    for layer in (plain, fast):
        outputs = layer(leaf := inputs.clone().requires_grad_())
        outputs.square().sum().backward()
        found.append([outputs, leaf.grad, layer.weight.grad, layer.bias.grad])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)

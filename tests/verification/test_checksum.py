import pytest
import torch

from commonweight.verification.replay import checksum


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def layer(request):
    """Its weights are below 1, as a model's mostly are, so casting them to integers leaves nothing."""
    torch.manual_seed(0)
    return torch.nn.Linear(8, 3, dtype=getattr(torch, request.param)).requires_grad_(False)


def test_any_one_flipped_bit_changes_the_checksum(layer):
    layer.register_buffer("scale", layer.bias[0].clone())
    sound = checksum(layer)
    for weights in layer.state_dict().values():
        for byte in weights.view(-1).view(torch.uint8):
            for bit in range(8):
                byte ^= 1 << bit
                assert checksum(layer) != sound
                byte ^= 1 << bit
    assert checksum(layer) == sound


def test_changed_signs_do_not_cancel_out(layer):
    layer.weight.abs_()
    sound = checksum(layer)
    layer.weight.neg_()
    assert checksum(layer) != sound

from pathlib import Path

from commonweight.coordinator.config import load_config
from commonweight.coordinator.placement import placement

SIZES = Path(__file__).parents[2] / "examples" / "sizes"


def placed(name, *overrides, adapter=0):
    found = placement(load_config(SIZES / f"{name}.toml", overrides), 1000, adapter)
    return [(each.device, each.part, each.memory_bytes) for each in found]


def test_ranks_divide_the_trainer_and_the_last_verifier_calibrates():
    trainers = [(f"cuda:{rank}", f"trainer {rank + 1}", 4000) for rank in range(4)]
    assert placed("8b") == [*trainers, ("cuda:4", "verifier 1", 4000), ("cuda:5", "verifier 2", 6000)]


def test_a_reference_model_is_whole_on_every_rank_and_a_frozen_one_is_narrow():
    assert placed("8b", "train.kl_weight=0.1")[0][2] == 4000 + 4000
    assert placed("32b", adapter=10)[0][2] == (2000 + 160) // 2

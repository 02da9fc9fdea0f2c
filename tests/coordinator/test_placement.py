from pathlib import Path

import pytest

from benchmarks.sizing import SHAPES, sizes_of
from commonweight.coordinator.config import load_config
from commonweight.coordinator.placement import on_gpus, parameters_on_disk, placement, share_gpus
from commonweight.coordinator.preparation import verifier_cache_bytes
from commonweight.errors import UsageError
from commonweight.model.worker import MODEST_CACHE_BYTES, Gpu
from tests.tiny import tiny_model

SIZES = Path(__file__).parents[2] / "examples" / "sizes"
GPUS = [Gpu(f"cuda:{number}", "", 28_000) for number in range(8)]


def placed(name, *overrides, adapter=0, gpus=GPUS):
    found = placement(on_gpus(load_config(SIZES / f"{name}.toml", overrides), gpus), 1000, adapter)
    return [(each.device, each.part, each.memory_bytes) for each in found]


def shared(name, count, *overrides, gpus=GPUS):
    return share_gpus(load_config(SIZES / f"{name}.toml", overrides), count, 1000, gpus)


def test_ranks_divide_the_trainer_and_a_verifiers_devices_its_model():
    trainers = [(f"cuda:{rank}", f"trainer {rank + 1}", (2000 + 160) // 3) for rank in range(3)]
    verifiers = [(f"cuda:{3 + half}", f"verifier {1 + half // 2}", 1000) for half in range(4)]
    assert placed("32b", adapter=10) == [*trainers, *verifiers, ("cuda:7", "node", 2000)]


def test_a_verifier_holds_two_bytes_a_weight_on_a_gpu_and_four_without_one():
    assert placed("1.5b") == [("cuda:0", "trainer", 16_000), ("cuda:0", "verifier", 2000)]
    assert placed("1.5b", gpus=[])[1] == ("auto", "verifier", 4000)


def test_ranks_divide_the_reference_and_with_lora_it_is_only_an_adapter():
    assert placed("8b", "train.kl_weight=0.1")[0][2] == (16_000 + 2000) // 4
    assert placed("1.5b", "train.kl_weight=0.1")[0][2] == 16_000 + 4000
    assert placed("32b", "train.kl_weight=0.1", adapter=10)[0][2] == (2000 + 160) // 3 + 20


def test_local_nodes_take_their_devices_in_turn_and_are_capped_only_where_they_share_one():
    assert shared("8b", 3, "devices.nodes=['cuda:6', 'cuda:7']") == [
        ("cuda:6", 2000 + 9600),
        ("cuda:7", None),
        ("cuda:6", 2000 + 9600),
    ]
    assert shared("1.5b", 2, gpus=[]) == [("auto", None)] * 2


def test_beside_the_trainer_nodes_leave_it_most_of_what_is_spare():
    assert shared("1.5b", 1) == [("cuda:0", 2000 + 8000 // 4)]
    assert shared("1.5b", 2) == [("cuda:0", 2000 + 6000 // 8)] * 2
    with pytest.raises(UsageError, match=r"cuda:0 would hold 30\.0 kB, and it has 28\.0 kB"):
        shared("1.5b", 6)


@pytest.mark.parametrize("name", SHAPES)
def test_each_part_of_an_example_fits_a_gpu_of_80_gb(name):
    sizes = sizes_of(name)
    node = sizes["a node's weights, and its first download"] + 16 * sizes["a node's cache for 1,000 tokens"]
    assert max(sizes["a rank in its largest pass"], sizes["that device with the longest turn"], node) < 0.9 * 80e9


@pytest.mark.parametrize(
    ("devices", "is_modest"), [("'cuda:4,cuda:5'", False), ("'cuda:4', 'cuda'", True), ("'cuda:4', 'cuda:4'", True)]
)
def test_only_verifiers_with_gpus_of_their_own_size_their_cache_by_what_is_free(devices, is_modest):
    config = load_config(SIZES / "8b.toml", [f"devices.verifiers=[{devices}]"])
    assert verifier_cache_bytes(config) == (MODEST_CACHE_BYTES if is_modest else None)


def test_only_the_files_that_transformers_loads_count_towards_a_models_size(tmp_path):
    (model := tiny_model("llama", tied=False)).save_pretrained(tmp_path)
    (tmp_path / "consolidated.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert parameters_on_disk(str(tmp_path)) == model.num_parameters()

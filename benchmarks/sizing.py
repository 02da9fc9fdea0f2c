"""Memory and bandwidth for the configs in examples/sizes. Computed from the models' shapes; nothing is run."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

from msgspec.structs import replace

from commonweight.cli.output import print_table
from commonweight.coordinator.config import DevicesConfig, load_config
from commonweight.coordinator.placement import placement, trainer_bytes
from commonweight.runtime.terminal import human_bytes

EXAMPLES = Path(__file__).parents[1] / "examples" / "sizes"

_PATCH_SHARE = 0.0011  # what weights.py measures at a learning rate of 1e-6, on a 135M model
_RESULT_BYTES_PER_TOKEN = 6
_HEAD_WIDTH = 128


class Shape(NamedTuple):
    layers: int
    hidden: int
    inner: int
    key_heads: int
    vocabulary: int

    @property
    def linear_layers(self) -> list[tuple[int, int]]:
        keys = self.key_heads * _HEAD_WIDTH
        return self.layers * [(self.hidden, width) for width in (*[self.hidden] * 2, *[keys] * 2, *[self.inner] * 3)]

    @property
    def parameters(self) -> int:
        return 2 * self.vocabulary * self.hidden + sum(rows * columns for rows, columns in self.linear_layers)

    def adapter_parameters(self, rank: int) -> int:
        return rank * sum(map(sum, self.linear_layers))


SHAPES = {
    "1.5b": Shape(28, 1536, 8960, 2, 151_936),
    "8b": Shape(36, 4096, 12_288, 8, 151_936),
    "32b": Shape(64, 5120, 27_648, 8, 152_064),
}


def sizes_of(name: str) -> dict[str, float]:
    shape, config = SHAPES[name], load_config(EXAMPLES / f"{name}.toml")
    adapter = shape.adapter_parameters(config.train.lora.rank) if config.train.lora else 0
    placed = placement(config, shape.parameters, adapter)
    all_weights = replace(config, train=replace(config.train, lora=None), devices=DevicesConfig())
    tokens = config.train.groups_per_step * config.sampling.group_size * config.sampling.max_tokens
    gathered = (len(config.trainer_devices) > 1) * 2 * shape.vocabulary * shape.hidden
    return {
        "trainer, all weights, over all ranks": trainer_bytes(all_weights, shape.parameters, 0),
        "a rank of the example's trainer": next(each for each in placed if "trainer" in each.part).memory_bytes,
        "and what it gathers whole": gathered * (2 if adapter else 8),  # frozen bfloat16, or float32 with gradients
        "the verifier that calibrates": max(each.memory_bytes for each in placed if "verifier" in each.part),
        "a node's weights, and its first download": 2 * shape.parameters,
        "a node's cache for 1,000 tokens": 1000 * 2 * 2 * shape.layers * shape.key_heads * _HEAD_WIDTH,
        "to each node, each step": 2 * adapter or 2 * shape.parameters * _PATCH_SHARE,
        "from all nodes, each step, at most": _RESULT_BYTES_PER_TOKEN * tokens,
    }


def main() -> None:
    sizes = {name: sizes_of(name) for name in SHAPES}
    rows = [(key, *(human_bytes(each[key]) for each in sizes.values())) for key in sizes["8b"]]
    print_table([("", *SHAPES), ("parameters", *(f"{each.parameters / 1e9:.2f}B" for each in SHAPES.values())), *rows])
    print(json.dumps(sizes))


if __name__ == "__main__":
    main()

"""The parts of `make test-gpu` that are quick enough for every change. Its run takes over a minute."""

from benchmarks.speeds.work import GROUP_SIZE, QUESTIONS, Setup
from benchmarks.whole_run import time_parts, write_inputs
from commonweight.coordinator.config import load_config
from tests.toy import write_toy_inputs


def test_its_config_puts_every_part_on_the_device(tmp_path):
    config = load_config(write_inputs(tmp_path, Setup("some/model", "cuda", 1), tokens=8), [])
    assert (config.train.device, config.verification.device) == ("cuda", "cuda")


def test_each_part_is_timed_on_the_same_tokens(tmp_path):
    write_toy_inputs(tmp_path)
    timings = time_parts(Setup(str(tmp_path / "model"), "cpu", 1), tokens=4)
    expected = dict.fromkeys(("engine", "verifier", "trainer"), len(QUESTIONS) * GROUP_SIZE * 4)
    assert {part: timing.tokens for part, timing in timings.items()} == expected

"""A real engine process under a real cap, measured by the kernel."""

import re
import sys
from pathlib import Path

import pytest

from commonweight.model.loading import write_policy
from commonweight.model.worker import PolicyWorker
from commonweight.rollout.interface import EngineSettings, SampledTurn, TurnRequest
from commonweight.rollout.transformers_engine import TransformersEngine
from tests.tiny import tiny_model

ENGINE = "commonweight.rollout.transformers_engine:TransformersEngine"
CAP_BYTES = 1200 * 10**6


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's allocations")
async def test_a_batch_that_would_pass_the_cap_is_shrunk_and_gives_the_same_tokens(tmp_path, capfd):
    # A step of all 64 turns at once takes three tensors of 500 MB.
    sizes = {"hidden_size": 8, "intermediate_size": 2_000_000, "num_hidden_layers": 1}
    policy = write_policy(tiny_model("llama", **sizes), tmp_path)
    requests = [TurnRequest([number] * 3, bytes([number]) * 32, 1.0, 2, []) for number in range(64)]
    async with PolicyWorker("engine", ENGINE, EngineSettings("float32", "cpu", 1, CAP_BYTES)) as engine:
        turns = await engine.call_on(policy, "generate", requests, returns=list[SampledTurn])
        peak = re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{engine._process.pid}/status").read_text())
    assert 1024 * int(peak[1]) <= CAP_BYTES
    assert "Out of memory; going on with" in capfd.readouterr().err
    uncapped = TransformersEngine(EngineSettings("float32", "cpu"))
    uncapped.load(policy)
    assert [turn.tokens for turn in turns[::16]] == [turn.tokens for turn in uncapped.generate(requests[::16])]

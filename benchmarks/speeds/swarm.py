"""A whole run through the command line: a coordinator, its trainer and verifier, and a node across libp2p."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.speeds.work import GROUP_SIZE, LEARNING_RATE, QUESTIONS, Setup, Timing
from commonweight.errors import UsageError
from commonweight.ledger.reader import read_ledger
from commonweight.ledger.records import Step
from tests.commands import wait_until
from tests.life import ENDLESS_REWARD

_SETTLING_STEPS = 3  # calibration and the node's own test come first, and the queue fills

_CONFIG = """
model = {model}
steps = 1000000  # so that nodes never stop working ahead

[[environment]]
kind = "exact"
data = "train.jsonl"
reward = "rewards.py:score"

[budget]
mode = "off"

[sampling]
group_size = {group_size}
temperature = 1.0
max_tokens = {length}

[train]
groups_per_step = {groups}
learning_rate = {learning_rate}
checkpoint_every = 1000000  # TRL saves none either
device = {device}
threads = {threads}

[verification]
precision = {precision}
threads = {threads}
device = {device}
"""


def steady_steps(setup: Setup, length: int, steps: int) -> Timing:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _write_inputs(folder, setup, length)
        command = [sys.executable, "-m", "commonweight", "run", "run.toml", "--dir", "run", "--local-nodes", "1"]
        env = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if setup.device == "cpu" else {})  # the node picks its own
        with subprocess.Popen(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as run:
            try:
                marks = [_await_step(folder / "run", _SETTLING_STEPS + step, run) for step in range(steps + 1)]
            finally:
                run.send_signal(signal.SIGINT)
    return Timing(marks[-1][0] - marks[0][0], sum(tokens for _, tokens in marks[1:]))


def _write_inputs(folder: Path, setup: Setup, length: int) -> None:
    values = {
        "model": str(Path(setup.model).resolve()) if Path(setup.model).exists() else setup.model,
        "group_size": GROUP_SIZE,
        "length": length,
        "groups": len(QUESTIONS),
        "learning_rate": LEARNING_RATE,
        "device": setup.device,
        "threads": max(setup.threads // 2, 1),  # the parts run side by side
        "precision": "bfloat16" if setup.device.startswith("cuda") else "float32",
    }
    (folder / "run.toml").write_text(_CONFIG.format_map({key: json.dumps(value) for key, value in values.items()}))
    (folder / "rewards.py").write_text(ENDLESS_REWARD)
    (folder / "train.jsonl").write_text("".join(json.dumps({"question": each}) + "\n" for each in QUESTIONS))


def _await_step(folder: Path, number: int, run: subprocess.Popen) -> tuple[float, int]:
    """When the step was published, and the tokens that it trained on."""

    def recorded() -> Step | None:
        try:
            with read_ledger(folder) as ledger:
                return next((step for step in ledger.records(Step) if step.step == number), None)
        except UsageError:
            return None

    step = wait_until(recorded, run, timeout_s=1800)
    return time.monotonic(), int(step.metrics["tokens"])

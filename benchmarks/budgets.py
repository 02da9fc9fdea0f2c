"""Does the budget reward teach a model to keep to its budget, and what does that cost in accuracy?

For each seed, one warmed-up model is trained through the swarm twice: with the budget reward, and without it (the
control). Both see the same prompts, budgets included.
"""

import argparse
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from commonweight.demo.problems import write_data
from commonweight.ledger.reader import read_ledger
from commonweight.ledger.records import Group
from commonweight.ledger.status import run_status

COMMAND = [sys.executable, "-m", "commonweight"]
ARMS = {"control": 0.0, "budget reward": 1.0}  # budget.weight
# Groups with equal rewards are replaced, and the control comes to have little else, so sampling is bounded too.
MOST_GROUPS = 96
RECIPE = """
model = "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = 12

[[environment]]
kind = "math"
data = "train.jsonl"
system = "Solve it."

[budget]
mode = "target"
tokens = [8, 24]
weight = 1.0
instruction = "Think for {budget} tokens."
prefill = "<think>\\nToken budget: {budget}"

[sampling]
group_size = 6
max_tokens = 34

[train]
groups_per_step = 4
learning_rate = 1e-5
max_lag = 1
checkpoint_every = 100
scale_advantages = true
threads = 1

[verification]
precision = "float32"
threads = 1
"""
WARM_UP = ["warmup.data=traces.jsonl", "warmup.steps=8", "warmup.batch_size=6", "warmup.learning_rate=7e-5"]


def train(config: Path, settings: list[str], model: Path, enough: Callable[[Path], bool], with_node: bool) -> None:
    """Run until the last step or until `enough`, and export the result."""
    if model.exists():
        return
    with tempfile.TemporaryDirectory(dir=model.parent) as scratch, ExitStack() as processes:
        folder = Path(scratch, "run")
        command = [*COMMAND, "run", str(config), "--dir", str(folder), *(f"--set={each}" for each in settings)]
        run = processes.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        processes.callback(run.terminate)
        assert run.stdout
        invite = run.stdout.readline().strip()
        if invite and with_node:
            command = [*COMMAND, "node", invite, "--home", str(Path(scratch, "node")), "--threads", "1"]
            processes.callback(processes.enter_context(subprocess.Popen(command)).terminate)
        while invite and run.poll() is None and not enough(folder):
            with suppress(subprocess.TimeoutExpired):
                run.wait(2)
        run.send_signal(signal.SIGINT)
        if run.wait():
            sys.exit(f"The run for {model} failed.")
        subprocess.run([*COMMAND, "export", str(folder), str(model)], check=True)
        (model.parent / f"{model.name}.txt").write_text(f"{run_status(folder).step} steps, {groups(folder)} groups")


def groups(run: Path) -> int:
    with read_ledger(run) as ledger:
        return sum(1 for _ in ledger.records(Group))


def train_seed(seed: int, folder: Path) -> None:
    write_data(folder, seed)
    config, warmed = folder / "run.toml", folder / "warm-up"
    config.write_text(RECIPE)
    train(config, [f"seed={seed}", *WARM_UP], warmed, lambda run: bool(run_status(run).policy), with_node=False)
    for arm, weight in ARMS.items():
        settings = [f"seed={seed}", f"model={warmed}", f"budget.weight={weight}"]
        train(config, settings, folder / arm, lambda run: groups(run) >= MOST_GROUPS, with_node=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the models here, and reuse those it has")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for seed in options.seeds:
            train_seed(seed, (options.keep or Path(scratch)).absolute() / f"seed-{seed}")


if __name__ == "__main__":
    main()

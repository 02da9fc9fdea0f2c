"""A short run on one device, with two honest nodes and a forger, and then the speed of each part alone.

It fails unless the forger is banned, no honest node is, and the audit passes with its own replays.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.speeds import work
from benchmarks.speeds.work import GROUP_SIZE, QUESTIONS, Episode, Setup, Timing
from commonweight.cli.output import print_table
from commonweight.ledger.status import RunStatus, run_status
from commonweight.node.daemon import KEY_NAME
from commonweight.protocol.ids import PeerId
from commonweight.runtime.terminal import set_up_process
from commonweight.swarm.home import load_identity

_HONEST, _FORGER = ("node-1", "node-2"), "forger"
_FORGERS_CHANCES = 10  # accepted results, after which it counts as not caught
_REPLAYS = 3
_PATIENCE_S = 1800

_CONFIG = """
model = {model}
steps = 1000000  # it is stopped once every node has shown what it is

[[environment]]
kind = "exact"
data = "train.jsonl"
reward = {reward}

[budget]
mode = "off"

[sampling]
group_size = {group_size}
max_tokens = {tokens}

[train]
groups_per_step = {groups}
device = {device}

[verification]
device = {device}
"""


def write_inputs(folder: Path, setup: Setup, tokens: int) -> Path:
    """Return the config's path. Thresholds and precisions are the defaults."""
    values = {
        "model": setup.model,
        "reward": f"{Path(work.__file__).resolve()}:reward",
        "group_size": GROUP_SIZE,
        "tokens": tokens,
        "groups": len(QUESTIONS),
        "device": setup.device,
    }
    (folder / "train.jsonl").write_text("".join(json.dumps({"question": each}) + "\n" for each in QUESTIONS))
    (folder / "run.toml").write_text(_CONFIG.format_map({key: json.dumps(value) for key, value in values.items()}))
    return folder / "run.toml"


def train(config: Path, run: Path, device: str, steps: int) -> dict[str, PeerId]:
    """Run until there are `steps`, and every node has been judged. Returns the nodes' ids by name."""
    homes = {name: run.with_name(name) for name in (*_HONEST, _FORGER)}
    for home in homes.values():
        home.mkdir()
    ids = {name: load_identity(home / KEY_NAME).peer_id for name, home in homes.items()}
    with ExitStack() as stack:
        coordinator = stack.enter_context(_running("commonweight", "run", config, "--dir", run))
        if not (invite := coordinator.stdout.readline().strip()):
            sys.exit("The run did not start; its error is above.")
        processes = {_FORGER: stack.enter_context(_running("commonweight.demo.forger", invite, homes[_FORGER]))}
        options = ["--device", device, "--threads", 1, "--engine", "transformers"]  # vLLM would take the whole GPU
        for name in _HONEST:
            processes[name] = stack.enter_context(
                _running("commonweight", "node", invite, "--home", homes[name], *options)
            )
        deadline = time.monotonic() + _PATIENCE_S
        while True:
            ended = {name for name, process in processes.items() if process.poll() is not None}
            status = run_status(run)
            banned = {name for name in ids for node in status.nodes if node.id == ids[name] and node.banned}
            if banned - {_FORGER} or (status.step >= steps and _all_are_judged(status, ids)):
                coordinator.terminate()  # first, or the nodes' open leases would count as lost
                coordinator.wait()
                return ids
            if ended - banned or coordinator.poll() is not None:
                sys.exit(f"The {', '.join(ended - banned) or 'coordinator'} process ended early; its error is above.")
            if time.monotonic() > deadline:
                sys.exit(f"After {_PATIENCE_S} s the run is at step {status.step}, waiting for {status.waiting_for}.")
            time.sleep(0.5)


def _all_are_judged(status: RunStatus, ids: dict[str, PeerId]) -> bool:
    needed = {ids[name]: _FORGERS_CHANCES if name == _FORGER else 1 for name in ids}
    return sum(node.banned or node.outcomes["accepted"] >= needed[node.id] for node in status.nodes) == len(ids)


def find_faults(run: Path, ids: dict[str, PeerId]) -> list[str]:
    """Show the run's status and its audit, and return what is wrong with it."""
    banned = {node.id for node in run_status(run).nodes if node.banned}
    faults = [f"the honest {name} was banned" for name in _HONEST if ids[name] in banned]
    if ids[_FORGER] not in banned:
        faults.append("the forger was not banned")
    subprocess.run(_command("commonweight", "status", run), check=True)
    if subprocess.run(_command("commonweight", "audit", run, "--replay", _REPLAYS)).returncode:
        faults.append("the audit did not pass")
    return faults


def time_parts(setup: Setup, tokens: int) -> dict[str, Timing]:
    """Time each part alone on one step's turns, after a pass that warms it up."""
    from benchmarks.speeds import ours  # it imports torch, which must come after `set_up_process`

    bench, rng = ours.Bench(setup), random.Random(0)
    policy, prompts = bench.policy(), bench.prompts()
    episodes = [
        Episode(prompt, rng.choices(prompt, k=tokens), rng.gauss(0, 1)) for prompt in prompts for _ in range(GROUP_SIZE)
    ]

    def second(part: type, method: str, *arguments: object) -> object:
        call = getattr(part(setup, policy), method)
        call(*arguments)
        return call(*arguments)

    engine = second(ours.Engine, "generate", episodes)
    verifier, logprobs = second(ours.Verifier, "replay", episodes)
    return {"engine": engine, "verifier": verifier, "trainer": second(ours.Trainer, "step", episodes, logprobs)}


def _command(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", module, *map(str, arguments)]


@contextmanager
def _running(module: str, *arguments: object) -> Iterator[subprocess.Popen[str]]:
    command = _command(module, *arguments)
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--tokens", type=int, default=512, help="the longest turn")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    set_up_process()
    model = str(Path(options.model).resolve()) if Path(options.model).exists() else options.model
    setup = Setup(model, options.device, len(os.sched_getaffinity(0)))

    folder = Path(tempfile.mkdtemp(prefix="whole-run-"))
    config, run = write_inputs(folder, setup, options.tokens), folder / "run"
    print(f"The run is in {run}, and is kept if it fails.", flush=True)
    if faults := find_faults(run, train(config, run, options.device, options.steps)):
        sys.exit(f"FAILED: {'; '.join(faults)}.")
    shutil.rmtree(folder)
    print("The forger was banned, and no honest node was.\n")

    speeds = {part: round(each.tokens / each.seconds, 1) for part, each in time_parts(setup, options.tokens).items()}
    print_table([(f"alone on {options.device}", "tokens a second"), *speeds.items()])
    print(json.dumps({f"{part}_tokens_per_second": speed for part, speed in speeds.items()}))


if __name__ == "__main__":
    main()

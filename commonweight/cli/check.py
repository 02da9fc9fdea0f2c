"""`check`: a dry run, which starts no swarm and keeps nothing."""

import json
import tempfile
from argparse import Namespace
from pathlib import Path

from commonweight.cli.output import print_json, print_table
from commonweight.coordinator.calibrating import sample_requests
from commonweight.coordinator.config import RunConfig, load_config
from commonweight.coordinator.preparation import Data, read_data, start_parts
from commonweight.protocol.thresholds import Thresholds
from commonweight.rollout.architecture import longest_turn
from commonweight.rollout.interface import PolicyFiles
from commonweight.runtime.signals import run_until_stopped
from commonweight.runtime.terminal import human_bytes


def check(options: Namespace) -> None:
    config = load_config(options.config, options.set)
    data = read_data(config)
    if options.tasks:
        _print_tasks(data)
    elif not run_until_stopped(lambda _: _dry_run(config, data, options.json)):
        raise KeyboardInterrupt


def _print_tasks(data: Data) -> None:
    for environment in data.environments:
        for problem in map(environment.problem, environment.training_rows):
            plain = [message["role"] for message in problem.messages] == ["user"]
            prompt = problem.messages[0]["content"] if plain else problem.messages
            print(json.dumps({"prompt": prompt, "answer": problem.answer}))


async def _dry_run(config: RunConfig, data: Data, as_json: bool) -> None:
    precision = config.verification.precision
    async with start_parts(config, data, config.model) as parts:
        with tempfile.TemporaryDirectory(prefix="commonweight-") as scratch:
            policy = await parts.trainer.call("write_policy", Path(scratch), returns=PolicyFiles)
            await parts.trainer.stop()
            size = sum(shard.stat().st_size for shard in policy.shards)
            requests = sample_requests(parts.curriculum, config, longest_turn(policy.config), step=0)
            thresholds = await parts.replayer.call_on(policy, "calibrate", requests, precision, returns=Thresholds)
    rows = sum(len(environment.training_rows) for environment in data.environments)
    held_out = sum(len(environment.held_out_rows) for environment in data.environments)
    prompt = parts.chat.decode(requests[0].prompt)
    if as_json:
        print_json(
            {"rows": rows, "held_out_rows": held_out, "prompt": prompt, "weights_bytes": size, "thresholds": thresholds}
        )
        return
    print_table(
        [
            ("data", f"{rows} rows to train on, {held_out} to evaluate"),
            ("a prompt", prompt),
            ("weights", f"{human_bytes(size)} for each node to download"),
            (
                "precision",
                f"the model computes in {precision}, where rounding explains margins up to {thresholds.margin:g}",
            ),
        ]
    )

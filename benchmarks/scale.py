"""Whether a run survives kills, load, a hostile swarm of a thousand nodes, and time."""

import argparse
import asyncio
import json
import logging
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import endurance
from benchmarks.simulation import load
from benchmarks.simulation.swarm import Phase, Scale, simulate
from commonweight.cli.output import print_table

Figures = dict[str, object]

_SETTLING_S = 360
_MEASURED_S = 1200


def kills(folder: Path, seed: int) -> Figures:
    with redirect_stdout(sys.stderr):
        return endurance.kill_at_random(folder, 35, seed)


def results(folder: Path, _: int) -> Figures:
    small, large = asyncio.run(load.measure(folder, starts=[1500, 15_000], window=1500))
    rows = [(rate.after, f"{rate.per_second:.0f}", f"{rate.per_cpu_second:.0f}") for rate in (small, large)]
    print_table([("results in the ledger", "results a second", "results a CPU-second"), *rows])
    return {
        "results_per_second": round(small.per_second),
        "at_ten_times_the_ledger": round(large.per_second / small.per_second, 2),
    }


def faults(folder: Path, seed: int) -> Figures:
    phases = {
        "calm": Phase(_MEASURED_S),
        "faults": Phase(_MEASURED_S, cheating=0.2, leaving_each_minute=0.1, hoarders=200),
    }
    histories = {}
    for name, phase in phases.items():
        (folder / name).mkdir()
        histories[name] = simulate(folder / name, seed, Scale(), [Phase(_SETTLING_S), phase])
    rows = [
        (name, each.steps[1] * 3600 // _MEASURED_S, each.cheats_banned, each.honest_and_banned, each.forged_and_trained)
        for name, each in histories.items()
    ]
    print_table([("swarm", "steps an hour", "cheats banned", "honest nodes banned", "forged episodes trained"), *rows])
    return {"throughput_under_faults": round(histories["faults"].steps[1] / histories["calm"].steps[1], 2)}


def growth(folder: Path, _: int) -> Figures:
    with redirect_stdout(sys.stderr):
        usage, disk = endurance.watch_growth(folder, 20, 200)
    rows = [
        (
            name,
            f"{a.memory / 1e6:.0f} to {b.memory / 1e6:.0f}",
            f"{a.files} to {b.files}",
            f"{a.threads} to {b.threads}",
        )
        for name, (a, b) in usage.items()
    ]
    print_table([("from step 20 to 200", "resident MB", "open files", "threads"), *rows])
    return {
        "memory_growth": round(max(late.memory / early.memory for early, late in usage.values()), 3),
        "open_files_growth": max(late.files - early.files for early, late in usage.values()),
        "other_disk_growth_bytes": disk,
    }


def main() -> None:
    parts = {part.__name__: part for part in (kills, results, faults, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    figures: Figures = {}
    for name in options.only or parts:
        with tempfile.TemporaryDirectory() as folder:
            figures |= parts[name](Path(folder), options.seed)
    print_table(list(figures.items()))
    print(json.dumps(figures))


if __name__ == "__main__":
    main()

"""How long `commonweight --help` takes, from the start of its process to the end."""

import json
import subprocess
import sys
import time
from statistics import median

from commonweight.cli.output import print_table

REPEATS = 21


def seconds(*arguments: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


def main() -> None:
    cases = {"python_s": ("-c", "pass"), "help_s": ("-m", "commonweight", "--help")}
    figures = {name: round(median(seconds(*case) for _ in range(REPEATS)), 3) for name, case in cases.items()}
    print_table([("Python alone", f"{figures['python_s']} s"), ("commonweight --help", f"{figures['help_s']} s")])
    print(json.dumps(figures))


if __name__ == "__main__":
    main()

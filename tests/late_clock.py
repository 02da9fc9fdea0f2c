"""The command line, on a machine whose clock is ten minutes behind."""

import time

from commonweight.cli.main import main

if __name__ == "__main__":
    true_ns = time.time_ns
    time.time_ns = lambda: true_ns() - 600 * 10**9
    time.time = lambda: time.time_ns() / 1e9
    main()

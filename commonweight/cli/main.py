"""The command line. Each command imports what it needs only when it runs."""

import os
import pkgutil
import sqlite3
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from commonweight.cli.parser import build_parser
from commonweight.errors import CommonweightError, UsageError
from commonweight.runtime.terminal import printable, set_up_process


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    def dispatch() -> None:
        options = build_parser().parse_args(arguments)
        pkgutil.resolve_name(f"commonweight.cli.{options.handler}")(options)

    exit_after(dispatch)


def exit_after(command: Callable[[], object]) -> NoReturn:
    """Run a command, and turn what it raises into a sentence and an exit status."""
    set_up_process()
    try:
        command()
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        sys.exit(130)
    except (CommonweightError, OSError, sqlite3.DatabaseError) as error:
        cause = f"The database can't be used: {error}." if isinstance(error, sqlite3.Error) else str(error)
        print(f"error: {printable(cause)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    sys.exit(0)

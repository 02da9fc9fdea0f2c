"""What runs inside a sandbox, where only this package and the standard library can be imported."""

import ast
import json
import os
import resource
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

from .channel import FAILED, PASSED, Channel

READY = b"\0ready\0"

_FILE = "<code>"


def start(main: Callable[..., int]) -> None:
    """Read the job from stdin, set the process's limits, and exit with the status that `main` returns."""
    cpu_seconds, memory_mb, pipes, arguments = json.load(sys.stdin)
    _limit(resource.RLIMIT_AS, memory_mb * 10**6)
    _limit(resource.RLIMIT_CPU, cpu_seconds, grace=1)  # SIGXCPU names the cause; SIGKILL follows if it is ignored
    _limit(resource.RLIMIT_NOFILE, 64)  # pipes and sockets hold memory that no other limit counts
    _limit(resource.RLIMIT_CORE, 1)  # unlike 0, this also keeps a crash from the machine's crash reporter
    os.write(1, READY)
    os._exit(main(*pipes, **arguments))


def _limit(kind: int, value: int, grace: int = 0) -> None:
    _, ceiling = resource.getrlimit(kind)
    if ceiling == resource.RLIM_INFINITY:
        ceiling = value + grace
    resource.setrlimit(kind, (min(value, ceiling), min(value + grace, ceiling)))


def script(code: str) -> int:
    """Run `code` as a notebook's cell: print a last expression's value, or the traceback."""
    module = sys.modules["__main__"] = ModuleType("__main__")
    try:
        tree = ast.parse(code, _FILE)
        last = [tree.body.pop()] if tree.body and isinstance(tree.body[-1], ast.Expr) else []
        exec(compile(tree, _FILE, "exec"), vars(module))
        exec(compile(ast.Interactive(last), _FILE, "single"), vars(module))
    except Exception as error:
        import traceback  # slow, and most runs don't need it

        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != _FILE:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0


def program(incoming: int, outgoing: int, readings: list[str]) -> int:
    """Run the first of `readings` that compiles, and answer the tests' calls to it."""
    for source in readings:
        with suppress(SyntaxError, ValueError):
            code = compile(source, "solution.py", "exec")
            break
    else:
        return FAILED
    module = sys.modules["solution"] = ModuleType("solution")
    exec(code, vars(module))
    channel = Channel(incoming, outgoing, lambda owner, name: True)
    channel.send("value", module)
    channel.receive()
    return FAILED


def tester(incoming: int, outgoing: int, helpers: str, names: list[str], tests: str) -> int:
    """Run the tests, with `names` taken from the program. An exception that escapes is the tests' own fault."""
    scope: dict[str, Any] = {"__name__": "tests"}
    exec(helpers, scope)
    code = compile(tests, "tests.py", "exec", optimize=0)
    try:
        solution = Channel(incoming, outgoing, _is_open).receive()
        scope |= {name: getattr(solution, name) for name in names}
        exec(code, scope)
    except ImportError:
        raise
    except BaseException:
        return FAILED
    return PASSED


def _is_open(owner: object, name: str) -> bool:
    """Admit only fields of the tests' own classes: those of a function or generator lead to expected values."""
    return type(owner).__module__ == "tests" and not name.startswith("_")

"""The model's program. It answers the tests' calls, and never sees the tests."""

import sys
from contextlib import suppress
from types import ModuleType

from .channel import FAILED, Channel


def main(incoming: int, outgoing: int, readings: list[str]) -> int:
    """Runs the first of `readings` that compiles."""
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

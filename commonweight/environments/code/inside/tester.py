"""The hidden tests. Their verdict is this process's exit status, and no code of the model's runs here."""

from typing import Any

from .channel import FAILED, PASSED, Channel


def main(incoming: int, outgoing: int, helpers: str, names: list[str], tests: str) -> int:
    """`names` are taken from the program. An exception that escapes is the tests' own fault."""
    scope: dict[str, Any] = {"__name__": "tests"}
    exec(helpers, scope)
    code = compile(tests, "tests.py", "exec", optimize=0)
    try:
        program = Channel(incoming, outgoing, _is_open).receive()
        scope |= {name: getattr(program, name) for name in names}
        exec(code, scope)
    except ImportError:
        raise
    except BaseException:
        return FAILED
    return PASSED


def _is_open(owner: object, name: str) -> bool:
    """Only the fields of the tests' own classes: those of a function or generator lead to the expected values."""
    return type(owner).__module__ == "tests" and not name.startswith("_")

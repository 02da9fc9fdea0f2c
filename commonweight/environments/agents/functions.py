"""Typed Python functions as tools, and the threads that the user's code runs on."""

import asyncio
import ctypes
import inspect
import logging
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, get_type_hints

import msgspec

from commonweight.environments.agents.toolbox import MAX_RESULT_CHARACTERS, Tool, ToolError
from commonweight.environments.user_code import describe
from commonweight.errors import RewardError, UsageError

_SECTION = re.compile(r"^(?:Args|Arguments|Returns|Raises):$", re.MULTILINE)
_ARGUMENT = re.compile(r"^( +)(\w+)(?: \(.*?\))?:(.*(?:\n\1 +.*)*)", re.MULTILINE)

log = logging.getLogger(__name__)
_reported: set[tuple[str, type]] = set()


class UserCodeError(Exception):
    """Stands for whatever the user's code raised, even `SystemExit`."""

    def __init__(self, raised: BaseException) -> None:
        self.raised = raised


class Lane:
    """Runs plain functions on one thread, as objects like SQLite's connections need, and async ones on the loop."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1)  # its thread ends once it is dropped

    async def run(self, function: Callable[..., Any], /, *arguments: object, **named: object) -> Any:
        thread = 0

        def work() -> Any:
            nonlocal thread
            try:
                thread = threading.get_ident()
                return function(*arguments, **named)
            except BaseException as error:
                raise UserCodeError(error) from None
            finally:
                thread = 0

        try:
            value = await asyncio.wrap_future(self._executor.submit(work))
        except asyncio.CancelledError:
            if thread:  # this ends a loop in Python at once, and a blocked call when it returns
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))
            self._executor = ThreadPoolExecutor(1)
            raise
        try:
            return await value if inspect.isawaitable(value) else value
        except (Exception, SystemExit) as error:
            raise UserCodeError(error) from None


class FunctionTool:
    """Raises `UsageError` unless the parameters of `function` can be told to a model."""

    def __init__(self, function: Callable[..., Any], path: Path) -> None:
        self._function = function
        self._path = path
        name = getattr(function, "__name__", repr(function))
        try:
            if not name.isidentifier():
                raise TypeError("it is not a named function")
            self._arguments = _arguments_type(function)
            schema = msgspec.json.schema(self._arguments)
        except (TypeError, ValueError, NameError) as error:
            raise UsageError(
                f"{name} in {path.name} can't be a tool ({error}); write it like `def add(a: int, b: int) -> int`."
            ) from None
        parameters = schema["$defs"].pop(self._arguments.__name__)
        del parameters["title"]
        summary, *sections = _SECTION.split(inspect.getdoc(function) or "")
        for _, argument, text in _ARGUMENT.findall("".join(sections)):
            if argument in parameters["properties"]:
                parameters["properties"][argument].setdefault("description", " ".join(text.split()))
        self.tool = Tool(name, summary.strip(), parameters | ({"$defs": schema["$defs"]} if schema["$defs"] else {}))

    async def call(self, lane: Lane, arguments: dict[str, Any]) -> str:
        try:
            typed = msgspec.convert(arguments, self._arguments, strict=False)
        except msgspec.ValidationError as error:
            raise ToolError(f"{error}.") from None
        try:
            value = await lane.run(self._function, **{name: getattr(typed, name) for name in arguments})
            text: str = value if isinstance(value, str) else await lane.run(_as_text, value)
            return text[:MAX_RESULT_CHARACTERS]
        except UserCodeError as error:
            raise self._explained(error.raised) from None

    def _explained(self, error: BaseException) -> Exception:
        if isinstance(error, RewardError):
            return RewardError(f"The tool {self.tool.name} failed: {error}")
        if (self.tool.name, type(error)) not in _reported:
            _reported.add((self.tool.name, type(error)))
            log.warning("The tool %s raised %s; the model is told.", self.tool.name, describe(error, self._path))
        return ToolError(f"{type(error).__name__}: {error}"[:MAX_RESULT_CHARACTERS])


def _arguments_type(function: Callable[..., Any]) -> type[msgspec.Struct]:
    hints = get_type_hints(function, include_extras=True)
    fields: list[Any] = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"{parameter} can't be given by name")
        if name not in hints:
            raise TypeError(f"{name} has no type")
        if parameter.default is parameter.empty:
            fields.append((name, hints[name]))
        elif isinstance(parameter.default, str | int | float):
            fields.append((name, hints[name], parameter.default))
        else:  # the model is not told of it, and the function's own default applies
            fields.append((name, hints[name], msgspec.field(default_factory=lambda: None)))
    return msgspec.defstruct("_Arguments", fields, kw_only=True, forbid_unknown_fields=True)


def _as_text(value: object) -> str:
    try:
        return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
    except (TypeError, ValueError):
        return str(value)

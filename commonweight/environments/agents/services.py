"""What a `Host` runs for the user's Python files: their functions as tools, or their `Environment`."""

import asyncio
import inspect
import logging
import reprlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import msgspec

from commonweight.environments.agents.environment import Environment
from commonweight.environments.agents.functions import FunctionTool, Lane, UserCodeError
from commonweight.environments.agents.toolbox import MAX_RESULT_CHARACTERS
from commonweight.environments.user_code import describe, finite, load_module
from commonweight.errors import RewardError, UsageError

log = logging.getLogger(__name__)


class FileTools:
    """The functions in a file's `__all__`, or else the public ones that it defines, but for those in `hidden`."""

    def __init__(self, path: str, hidden: list[str]) -> None:
        self._path = Path(path)
        self._hidden = hidden

    async def __aenter__(self) -> Self:
        module = load_module(self._path)
        own = [
            name
            for name, value in vars(module).items()
            if inspect.isroutine(value) and getattr(value, "__module__", None) == module.__name__ and name[0] != "_"
        ]
        names = [name for name in getattr(module, "__all__", own) if name not in self._hidden]
        if not names:
            raise UsageError(f"{self._path} has no tools; define a function like `def add(a: int, b: int) -> int`.")
        tools = [FunctionTool(getattr(module, name, name), self._path) for name in names]
        self._tools = {each.tool.name: each for each in tools}
        return self

    async def __aexit__(self, *_: object) -> None:
        return None

    def describe(self) -> Any:
        return msgspec.to_builtins([each.tool for each in self._tools.values()])

    async def call(self, name: str, arguments: dict[str, Any]) -> str:
        return await self._tools[name].call(Lane(), arguments)


@dataclass
class _Episode:
    lane: Lane = field(default_factory=Lane)
    opening: asyncio.Lock = field(default_factory=asyncio.Lock)  # an episode may be given up before it is open
    environment: Environment | None = None
    tools: dict[str, FunctionTool] = field(default_factory=dict)


class Episodes:
    """An instance of the user's class for each episode, by a number that the parent gives."""

    def __init__(self, path: str, name: str) -> None:
        self._path = Path(path)
        self._name = name
        self._episodes: dict[int, _Episode] = {}

    async def __aenter__(self) -> Self:
        found = getattr(load_module(self._path), self._name, None)
        if not (isinstance(found, type) and issubclass(found, Environment)):
            raise UsageError(
                f"{self._path} has no environment {self._name!r}; "
                f"define `class {self._name}(commonweight.Environment)`."
            )
        self._class = found
        return self

    async def __aexit__(self, *_: object) -> None:
        return None

    def describe(self) -> dict[str, bool]:
        return {"has_reward": self._class.reward is not Environment.reward}

    async def open(self, number: int, row: dict[str, Any]) -> dict[str, Any]:
        episode = self._episodes[number] = _Episode()
        async with episode.opening:
            environment = episode.environment = await self._run(episode, "__init__", self._class, row)
        vars(environment).setdefault("row", row)
        environment.messages = []
        prompt = await self._run(episode, "prompt", environment.prompt)
        functions = await self._run(episode, "tools", environment.tools)
        if not isinstance(functions, list | tuple):
            raise self._returned("tools", functions, "a list of functions")
        episode.tools = {each.tool.name: each for each in (FunctionTool(f, self._path) for f in functions)}
        try:
            prompt = msgspec.convert(msgspec.to_builtins(prompt), str | list[dict[str, Any]] | None)
        except (TypeError, ValueError):
            raise self._returned("prompt", prompt, "text or a list of messages") from None
        return {"prompt": prompt, "tools": msgspec.to_builtins([each.tool for each in episode.tools.values()])}

    async def hear(self, number: int, messages: list[dict[str, Any]]) -> None:
        with suppress(RewardError):  # the next request says so
            self._find(number)[1].messages += messages

    async def call(self, number: int, name: str, arguments: dict[str, Any]) -> str:
        episode, _ = self._find(number)
        return await episode.tools[name].call(episode.lane, arguments)

    async def respond(self, number: int, reply: str) -> str | None:
        episode, environment = self._find(number)
        response = await self._run(episode, "respond", environment.respond, reply)
        if not isinstance(response, str | None):
            raise self._returned("respond", response, "text or None")
        return response and response[:MAX_RESULT_CHARACTERS]

    async def turn_reward(self, number: int) -> tuple[float, bool]:
        """And whether the episode is done."""
        episode, environment = self._find(number)
        reward = await self._run(episode, "turn_reward", environment.turn_reward)
        return self._finite("turn_reward", reward), bool(environment.done)

    async def reward(self, number: int, answer: str) -> float:
        episode, environment = self._find(number)
        return self._finite("reward", await self._run(episode, "reward", environment.reward, answer))

    async def close(self, number: int) -> None:
        if (episode := self._episodes.pop(number, None)) is None:
            return
        async with episode.opening:
            try:
                if episode.environment is not None:
                    await self._run(episode, "close", episode.environment.close)
            except RewardError as error:
                log.warning("%s", error)

    def _find(self, number: int) -> tuple[_Episode, Environment]:
        episode = self._episodes.get(number)
        if episode is None or episode.environment is None:
            raise RewardError(
                f"{self._name} lost this episode when its process crashed or froze; see the log for where."
            )
        return episode, episode.environment

    async def _run(self, episode: _Episode, method: str, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return await episode.lane.run(function, *arguments)
        except UserCodeError as error:
            raise RewardError(
                f"{self._name}.{method} raised {describe(error.raised, self._path)}; mend {self._path.name}."
            ) from None

    def _finite(self, method: str, value: Any) -> float:
        if (number := finite(value)) is None:
            raise self._returned(method, value, "a finite number")
        return number

    def _returned(self, method: str, value: object, wanted: str) -> RewardError:
        return RewardError(f"{self._name}.{method} returned {reprlib.repr(value)}; it must return {wanted}.")

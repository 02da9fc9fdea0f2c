"""The kind "my_env.py:MyEnvironment": the user's `Environment`, played from outside the process that it lives in."""

import zlib
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import count
from pathlib import Path
from typing import Any

import msgspec

from commonweight.environments.agents.episode import EpisodeEnv
from commonweight.environments.agents.host import Host
from commonweight.environments.agents.tool_calls import Tool, Toolbox, ToolCall, ToolError
from commonweight.environments.agents.tools import ToolSource
from commonweight.environments.config import BudgetConfig, EnvironmentConfig
from commonweight.environments.data import read_problem
from commonweight.environments.rows import Message, Problem, Row
from commonweight.errors import RewardError, UsageError

_PREVIEWS = 8


class CustomSource(ToolSource):
    def __init__(self, config: EnvironmentConfig, budget: BudgetConfig, max_tokens: int) -> None:
        path, _, name = config.kind.rpartition(":")
        if not (path and name.isidentifier()):
            raise UsageError(f'The kind {config.kind!r} must name a file and a class, like "my_env.py:MyEnvironment".')
        self._host = Host(name, config.tool_timeout_s, "services:Episodes", Path(path).absolute(), name)
        self._numbers = count()
        self._previews: dict[str, EpisodeEnv] = {}
        super().__init__(config, budget, max_tokens)

    def problem(self, row: Row) -> Problem:
        return read_problem(row, self.config, needs_prompt=False)

    def preview(self, problem: Problem) -> EpisodeEnv:
        """Only playing tells a row's prompt, so for most rows one of the first rows' stands in."""
        previews = list(self._previews.values())
        return self._previews.get(problem.row.place, previews[zlib.crc32(problem.row.place.encode()) % len(previews)])

    @asynccontextmanager
    async def open_episode(self, problem: Problem) -> AsyncIterator[EpisodeEnv]:
        episode = _Remote(self._host, next(self._numbers), problem.row.place)
        try:
            opened = await episode.ask("open", problem.row.fields)
            tools = msgspec.convert(opened["tools"], list[Tool])
            prompt = self._prompt(opened["prompt"], problem)
            yield _CustomEnv(prompt, self.toolboxes, tools, episode, self._has_reward)
        finally:
            episode.tell("close")

    @property
    def _has_reward(self) -> bool:
        return bool(self._host.description["has_reward"]) and not self.config.reward

    def _check_rows(self) -> None:
        """Whether they need answers is known only once the class is loaded."""
        for _ in self._problems():
            pass

    async def _start(self, stack: AsyncExitStack) -> None:
        await super()._start(stack)
        await stack.enter_async_context(self._host)
        self._grade_by(None if self._has_reward else self._usual_reward())
        faults = []
        for row in self.training_rows[:_PREVIEWS]:
            try:
                async with self.open_episode(self.problem(row)) as env:
                    self._previews[row.place] = env
            except RewardError as error:
                faults.append(error)
        if not self._previews:
            raise UsageError(str(faults[0]))

    def _prompt(self, given: str | list[Message] | None, problem: Problem) -> list[Message]:
        messages = problem.messages
        if given is not None:
            row = Row({"prompt": given}, f"{problem.row.place}, as {self._host.title}.prompt gives it,")
            own = read_problem(row, EnvironmentConfig(kind=self.config.kind)).messages
            messages = own if own[0]["role"] == "system" else [m for m in messages if m["role"] == "system"] + own
        if all(message["role"] == "system" for message in messages):
            raise UsageError(f"{problem.row.place} has no prompt; add one, or define {self._host.title}.prompt.")
        return messages


class _Remote:
    """One instance of the user's class."""

    def __init__(self, host: Host, number: int, place: str) -> None:
        self._host = host
        self._number = number
        self._place = place

    async def call(self, call: ToolCall) -> str:
        return str(await self._host.request("call", self._number, call.name, call.arguments))

    async def ask(self, method: str, *arguments: object) -> Any:
        try:
            return await self._host.request(method, self._number, *arguments)
        except ToolError as error:
            raise RewardError(
                f"{self._place}: {self._host.title} failed at `{method}`. {error} Mend it, or raise tool_timeout_s."
            ) from None
        except RewardError as error:
            raise RewardError(f"{self._place}: {error}") from None

    def tell(self, method: str, *arguments: object) -> None:
        self._host.notify(method, self._number, *arguments)


class _CustomEnv(EpisodeEnv):
    def __init__(
        self, prompt: list[Message], toolboxes: Sequence[Toolbox], tools: list[Tool], remote: _Remote, has_reward: bool
    ) -> None:
        super().__init__(prompt, toolboxes, tools)
        self._remote = remote
        self._has_reward = has_reward

    async def call(self, call: ToolCall) -> str:
        return await (super().call(call) if call.name in self._toolboxes else self._remote.call(call))

    def observe(self, messages: Sequence[Message]) -> None:
        self._remote.tell("observe", messages)

    async def respond(self, reply: str) -> str | None:
        response: str | None = await self._remote.ask("respond", reply)
        return response

    async def end_turn(self) -> tuple[float, bool]:
        reward, done = await self._remote.ask("turn_reward")
        return reward, done

    async def reward(self, answer: str) -> float | None:
        return float(await self._remote.ask("reward", answer)) if self._has_reward else None

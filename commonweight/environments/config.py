"""The `[[environment]]` and `[sampling]` sections of run.toml."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from commonweight.environments.code.config import SandboxConfig
from commonweight.environments.source_config import SourceConfig
from commonweight.protocol.limits import MAX_LEASE_TURNS, MAX_TURN_TOKENS

_Name = Annotated[str, Meta(min_length=1)]


class EnvironmentConfig(SourceConfig, frozen=True, kw_only=True, forbid_unknown_fields=True):
    tools: Annotated[
        _Name | list[_Name], Meta(description='Python files whose functions are tools, or the built-in "python".')
    ] = field(default_factory=list)
    mcp_server: Annotated[
        _Name | list[_Name], Meta(description="An MCP server with tools: its URL, or its command as a list.")
    ] = field(default_factory=list)
    passages: Annotated[
        Path | None, Meta(description="What `search` looks through, if not the rows' own contexts.")
    ] = None
    search_results: Annotated[int, Meta(ge=1, le=100, description="Passages that one search returns.")] = 3
    max_turns: Annotated[int, Meta(ge=1, le=10_000, description="The most turns in an episode.")] = 8
    max_episode_tokens: Annotated[
        Annotated[int, Meta(ge=2)] | None,
        Meta(description="The most tokens in an episode, prompt and results included; else the model's context."),
    ] = None
    max_result_tokens: Annotated[int, Meta(ge=1, description="A tool's result is cut to this length.")] = 1024
    tool_timeout_s: Annotated[
        float, Meta(gt=0, le=86_400, description="Seconds for one call of a tool, or of your environment.")
    ] = 30.0
    budget_per: Annotated[
        Literal["turn", "episode"], Meta(description="What the thinking budget is for, where there are many turns.")
    ] = "turn"
    max_lag: Annotated[
        Annotated[int, Meta(ge=0)] | None, Meta(description="In place of `train.max_lag`, for this environment.")
    ] = None
    sandbox: SandboxConfig = SandboxConfig()
    verifiers: Annotated[dict[str, Any], Meta(description="For `verifiers`: that library's own `[env]` table.")] = (
        field(default_factory=dict)
    )
    eval_taskset: Annotated[
        dict[str, Any] | None, Meta(description="For `verifiers`: the taskset's settings that give held-out tasks.")
    ] = None
    max_rollouts: Annotated[int, Meta(ge=1, le=4096, description="For `verifiers`: episodes in play at once.")] = 32

    @property
    def multi_turn(self) -> bool:
        return self.kind in ("tools", "search", "verifiers") or ":" in self.kind

    def located(self, locate: Callable[[str], Path]) -> Self:
        def full(name: str) -> str:
            return os.fspath(locate(name))

        tools = [self.tools] if isinstance(self.tools, str) else self.tools
        server = self.mcp_server
        if isinstance(server, list):
            server = [full(word) if os.path.isfile(full(word)) else word for word in server]
        located = super().located(locate)
        return replace(
            located,
            data=full(self.data or ".") if self.kind == "verifiers" else located.data,
            kind=full(self.kind) if ":" in self.kind else self.kind,
            tools=[full(name) if name.endswith(".py") else name for name in tools],
            mcp_server=server,
        )


class SamplingConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    group_size: Annotated[int, Meta(ge=2, le=MAX_LEASE_TURNS, description="Episodes compared for each task.")] = 8
    temperature: Annotated[float, Meta(ge=0.01, le=100, description="For training and evaluation alike.")] = 1.0
    max_tokens: Annotated[int, Meta(ge=1, lt=MAX_TURN_TOKENS, description="The most tokens in a turn.")] = 512
    by_pass_rate: Annotated[bool, Meta(description="Draw solved and hopeless problems less often.")] = True

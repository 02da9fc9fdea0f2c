"""The sandbox as the built-in tool "python"."""

from typing import Any, Self

from commonweight.environments.agents.toolbox import Tool, ToolError
from commonweight.environments.code.sandbox import a_core, require_sandbox, sandboxed
from commonweight.environments.config import EnvironmentConfig

_PYTHON = Tool(
    "python",
    "Run a Python program and return what it prints. It has the standard library, but no files, network or threads. "
    "Nothing is kept between calls.",
    {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"], "additionalProperties": False},
)


class PythonTool:
    def __init__(self, config: EnvironmentConfig) -> None:
        self._config = config
        self.tools = [_PYTHON]

    async def __aenter__(self) -> Self:
        await require_sandbox(self._config.sandbox)
        return self

    async def __aexit__(self, *_: object) -> None:
        return None

    async def call(self, name: str, arguments: dict[str, Any]) -> str:
        async with a_core(), sandboxed("script", {"code": arguments["code"]}, self._config.sandbox) as sandbox:
            outcome = await sandbox.outcome(self._config.tool_timeout_s)
        if outcome.exceeded:  # said first, as a long result loses its end
            raise ToolError(f"The program was stopped at its limit on {outcome.exceeded}.\n{outcome.output}".rstrip())
        if outcome.status:
            raise ToolError(outcome.output.rstrip() or f"The program exited with status {outcome.status}.")
        return outcome.output.rstrip() or "The program printed nothing."

"""What a source of tools offers: the user's file, an MCP server, or one that is built in."""

from typing import Any, Protocol, Self

from msgspec import Struct

MAX_RESULT_CHARACTERS = 1 << 20
ERROR_MARK = "Error: "
CUT_MARK = " [cut short]"


class Tool(Struct, frozen=True):
    """`parameters` is the JSON schema of an object."""

    name: str
    description: str
    parameters: dict[str, Any]


class ToolError(Exception):
    """A call went wrong, and the model is told so in place of a result."""


class Toolbox(Protocol):
    """Shared by all episodes. Entering it starts what it needs, or raises `UsageError`."""

    @property
    def tools(self) -> list[Tool]:
        """Known once it has been entered."""

    async def __aenter__(self) -> Self: ...

    async def __aexit__(self, *_: object) -> None: ...

    async def call(self, name: str, arguments: dict[str, Any]) -> str:
        """`arguments` fit the tool's schema. Never blocks the event loop, and keeps to `tool_timeout_s`.

        Raises `ToolError` where the call is at fault, and `RewardError` where we are.
        """

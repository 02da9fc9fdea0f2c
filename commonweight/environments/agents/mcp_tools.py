"""The service that a `Host` runs for an MCP server: the official SDK's client."""

import asyncio
import json
import os
from contextlib import AsyncExitStack
from typing import Any

from commonweight.environments.agents.tool_calls import MAX_RESULT_CHARACTERS, ToolError
from commonweight.environments.lifecycle import Managed
from commonweight.errors import UsageError, missing_extra

_CONNECT_S = 120.0
_MAX_PAGES = 100


class McpTools(Managed):
    """Serves the tools of the MCP server at a URL, or of one that a command starts."""

    def __init__(self, server: str | list[str]) -> None:
        self._server = server
        self._tools: list[Any] = []

    async def _start(self, stack: AsyncExitStack) -> None:
        try:
            from mcp import Client, StdioServerParameters, stdio_client
        except ImportError:
            raise missing_extra("`mcp_server`", "mcp") from None
        server = self._server
        if isinstance(server, str):
            client = Client(server)
        else:
            client = Client(stdio_client(StdioServerParameters(command=server[0], args=server[1:], env={**os.environ})))
        try:
            async with asyncio.timeout(_CONNECT_S), AsyncExitStack() as connecting:
                self._client = await connecting.enter_async_context(client)
                await self._list_tools()
                stack.push_async_exit(connecting.pop_all())
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            raise UsageError(
                f"The MCP server did not answer ({str(error) or type(error).__name__}); check `mcp_server`."
            ) from None

    def describe(self) -> list[dict[str, Any]]:
        if not self._tools:
            raise UsageError("The MCP server has no tools; check `mcp_server`.")
        return [
            {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
            for tool in self._tools
        ]

    async def call(self, name: str, arguments: dict[str, Any]) -> str:
        from mcp import MCPError
        from mcp.types import CONNECTION_CLOSED

        try:
            result = await self._client.call_tool(name, arguments)
        except MCPError as error:
            if error.code == CONNECTION_CLOSED:
                raise ConnectionError("The MCP server has gone, and will be started again.") from None
            raise ToolError(error.message[:MAX_RESULT_CHARACTERS]) from None
        except (RuntimeError, ValueError) as error:  # the SDK's checks of a result
            raise ToolError(str(error)[:MAX_RESULT_CHARACTERS]) from None
        text = "\n".join(map(_text_of, result.content))
        if not result.content and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise ToolError(text[:MAX_RESULT_CHARACTERS])
        return text[:MAX_RESULT_CHARACTERS]

    async def _list_tools(self) -> None:
        cursor = None
        for _ in range(_MAX_PAGES):
            page = await self._client.list_tools(cursor=cursor)
            self._tools += page.tools
            if not (cursor := page.next_cursor):
                return


def _text_of(block: Any) -> str:
    """Return the text of a block or of its resource, or a placeholder if it has none."""
    return str(getattr(getattr(block, "resource", block), "text", f"[{block.type}, which can't be shown]"))

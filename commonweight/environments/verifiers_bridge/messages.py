"""The library's chat messages, as ours."""

from typing import Any

from commonweight.environments.rows import Message
from commonweight.errors import UsageError


def read_message(message: dict[str, Any]) -> Message:
    content = message.get("content") or ""
    if isinstance(content, list):
        if any(part.get("type") != "text" for part in content):
            raise UsageError("The environment shows the model an image; only text can be trained on.")
        content = "\n".join(part["text"] for part in content)
    return {key: message[key] for key in ("role", "name", "tool_calls") if message.get(key)} | {"content": content}

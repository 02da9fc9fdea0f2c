"""Rewrites the table in configuration.md from the config's own types: `python docs/generate_configuration.py`."""

import json
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import inspect

from commonweight.coordinator.config import choices_of, settings

PAGE = Path(__file__).with_name("configuration.md")
_HEADER = "| key | default | meaning |\n|---|---|---|\n"


def page() -> str:
    introduction = PAGE.read_text().partition(_HEADER)[0]
    return introduction + _HEADER + "".join(_rows())


def _rows() -> Iterator[str]:
    for name, field in settings():
        assert isinstance(field.type, inspect.Metadata) and field.type.extra_json_schema, f"{name} has no description"
        meaning = field.type.extra_json_schema["description"]
        if choices := choices_of(field.type):
            meaning += f" One of {', '.join(f'`{value}`' for value in choices)}."
        yield f"| `{name}` | {_default(field)} | {meaning} |\n"


def _default(field: inspect.Field) -> str:
    if field.required:
        return "required"
    value = field.default_factory() if callable(field.default_factory) else field.default
    return "" if value is None else f"`{json.dumps(msgspec.to_builtins(value))}`"


if __name__ == "__main__":
    PAGE.write_text(page())

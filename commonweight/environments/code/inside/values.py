"""Plain values as JSON. A subclass arrives as its base, so no method of the sender's comes with it."""

import importlib
from collections.abc import Callable
from typing import Any

_COLLECTIONS = ("builtins.list", "builtins.tuple", "builtins.set", "builtins.frozenset", "collections.deque")
# For each type: how to take a value apart, and how to build one from the type and those parts.
_FORMS: dict[str, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    **dict.fromkeys(_COLLECTIONS, (list, lambda kind, items: kind(items))),
    "builtins.dict": (lambda value: [*value, *value.values()], lambda _, items: _paired(items)),
    "builtins.int": (lambda value: [hex(value)], lambda _, text: int(text[0], 16)),  # JSON's stop at 4,300 digits
    "builtins.bytes": (lambda value: [value.hex()], lambda kind, text: kind.fromhex(*text)),
    "builtins.bytearray": (lambda value: [value.hex()], lambda kind, text: kind.fromhex(*text)),
    "builtins.complex": (lambda value: [value.real, value.imag], lambda kind, parts: kind(*parts)),
    "builtins.range": (lambda value: [value.start, value.stop, value.step], lambda kind, parts: kind(*parts)),
    "decimal.Decimal": (lambda value: [str(value)], lambda kind, text: kind(*text)),
    "fractions.Fraction": (lambda value: value.as_integer_ratio(), lambda kind, parts: kind(*parts)),
    "datetime.date": (lambda value: [value.isoformat()], lambda kind, text: kind.fromisoformat(*text)),
    "datetime.time": (lambda value: [value.isoformat()], lambda kind, text: kind.fromisoformat(*text)),
    "datetime.datetime": (lambda value: [value.isoformat()], lambda kind, text: kind.fromisoformat(*text)),
    "datetime.timedelta": (lambda span: [span.days, span.seconds, span.microseconds], lambda kind, parts: kind(*parts)),
}
_TYPES = (bool, int, float, complex, str, bytes, list, tuple, set, frozenset, dict)


def pack(value: Any, refer: Callable[[object], list[Any]]) -> Any:
    """`refer` packs what is not plain."""
    if value is None or isinstance(value, bool | float | str) or (isinstance(value, int) and abs(value) < 1 << 63):
        return value
    if isinstance(value, type) and value in _TYPES:
        return ["type", _TYPES.index(value)]
    for kind in type(value).__mro__:
        if (name := f"{kind.__module__}.{kind.__name__}") in _FORMS:
            return [name, [pack(part, refer) for part in _FORMS[name][0](value)]]
    return refer(value)


def unpack(data: Any, resolve: Callable[[str, int], object]) -> Any:
    """`resolve` unpacks what `refer` packed."""
    if data is None or isinstance(data, bool | int | float | str):
        return data
    name, parts = data
    if name == "type":
        return _TYPES[parts]
    if name not in _FORMS:
        return resolve(name, parts)
    module, _, kind = name.partition(".")
    return _FORMS[name][1](getattr(importlib.import_module(module), kind), [unpack(part, resolve) for part in parts])


def _paired(items: list[Any]) -> dict[Any, Any]:
    return dict(zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True))

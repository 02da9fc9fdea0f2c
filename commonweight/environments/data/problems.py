"""Finds the prompt, the gold answers and the options in a row's columns."""

import ast
import json
import re
import string
import unicodedata
from contextlib import suppress
from decimal import Decimal
from typing import Any

from commonweight.environments.config import GENERATED_KIND, EnvironmentConfig
from commonweight.environments.rows import ANSWER_COLUMNS, PROMPT_COLUMNS, Message, Problem, Row, check_limits
from commonweight.errors import UsageError

_CHOICES_COLUMNS = ("choices", "options")
_SYSTEM_COLUMNS = ("system", "system_prompt")
_MESSAGE_EXTRAS = ("name", "tool_call_id", "tool_calls")
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's
_BEGINS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from)["']""")
_LETTERS = string.ascii_uppercase

# Numbers, as people and spreadsheets write them.
_PLAIN_SIGNS = str.maketrans(
    {chr(0xFEE0 + ord(sign)): sign for sign in "0123456789+-.,"}  # full-width
    | dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}", "-")
    | dict.fromkeys("\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}", "_")
)
_GROUPED = r"[1-9]\d{{0,2}}(?:[{}_]\d{{3}})+"
_WITH_POINT = re.compile(rf"[-+]?(?:(?:\d+|{_GROUPED.format(',')})(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d\d?)?", re.ASCII)
_WITH_COMMA = re.compile(rf"[-+]?(?:\d+|{_GROUPED.format('. ')})(?:,\d+)?(?:[eE][-+]?\d\d?)?%?", re.ASCII)
_THOUSANDS_OR_DECIMALS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_ACCOUNTANTS_NEGATIVE = re.compile(r"\(\d+(?:\.\d+)?\)|\d[\d.,]*-")
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_FRACTION_MADE_A_DATE = re.compile(rf"\d\d?-{_MONTH}|{_MONTH}-\d\d")


def read_problem(row: Row, config: EnvironmentConfig, needs_prompt: bool = True) -> Problem:
    """Return the row's problem. It may lack an answer, as a user's reward needs none, unless its column is named."""
    prompt = _find(row, "prompt", config.prompt_column, PROMPT_COLUMNS, required=needs_prompt)
    messages = [] if prompt is None else _read_messages(prompt, row.place)
    system = _as_text(row.column(*_SYSTEM_COLUMNS))
    if system and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": system})
    answers = _read_answers(row, config)
    choices: list[str] = []
    if config.kind == "choice":
        options = _read_options(row, config)
        choices = list(options.values())
        answers = [_letter(answer, options, config.first_choice, row.place) for answer in answers]
        if choices and (asking := [message for message in messages if message["role"] == "user"]):
            listed = "".join(f"{letter}. {choice}\n" for letter, choice in zip(_LETTERS, choices, strict=False))
            asking[-1]["content"] += f"\n{listed}Answer with the letter."
    return Problem(messages, answers[0] if answers else None, row, answers[1:], choices)


def _find(row: Row, what: str, named: str | None, usual: tuple[str, ...], required: bool) -> Any:
    names = (named,) if named else usual
    value = row.column(*names)
    if value is None and required:
        wanted, present = " or ".join(map(repr, names)), ", ".join(map(repr, list(row.fields)[:20])) or "none"
        raise UsageError(
            f"{row.place} has no {what} under {wanted} (its columns: {present}); fill it in, or set {what}_column."
        )
    return value


def _read_messages(prompt: object, place: str) -> list[Message]:
    if isinstance(prompt, str) and _BEGINS_MESSAGES.match(prompt):
        prompt = _unpacked(prompt, place)
    if text := _as_text(prompt):
        return [{"role": "user", "content": text}]
    items = prompt if isinstance(prompt, list) else [None]
    return [_read_message(Row(item if isinstance(item, dict) else {}, place)) for item in items]


def _read_message(item: Row) -> Message:
    role, content = item.column("role", "from"), item.column("content", "value")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text", "")) for part in content)
    extras = {key: value for key in _MESSAGE_EXTRAS if (value := item.column(key)) is not None}
    text = "" if content is None and (extras or "content" in item.fields) else _as_text(content)
    if not isinstance(role, str) or text is None:
        raise UsageError(
            f"{item.place} has a prompt that is neither text nor a list of messages; "
            'write it as text, or as [{"role": "user", "content": "..."}].'
        )
    role = role.strip().lower()
    return {"role": _ROLES.get(role, role), "content": text, **extras}


def _read_answers(row: Row, config: EnvironmentConfig) -> list[str]:
    """Return the accepted answers: one, or several if the column holds a list."""
    value = _find(row, "answer", config.answer_column, ANSWER_COLUMNS, required=bool(config.answer_column))
    texts = [_as_text(_squad_text(each)) for each in _as_list(_squad_text(value))]
    if None in texts:
        if config.answer_column and not config.reward and config.kind != GENERATED_KIND:
            raise UsageError(f"{row.place} has an answer that is neither text nor a number; write it as text.")
        return []
    return [plain_number(text) if config.has_numeric_answers else text for text in texts if text]


def _squad_text(value: object) -> object:
    return value.get("text") if isinstance(value, dict) else value


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _read_options(row: Row, config: EnvironmentConfig) -> dict[str, str]:
    """Return the options by their labels in the data. There are none if the question itself lists them."""
    value = _find(row, "choices", config.choices_column, _CHOICES_COLUMNS, required=bool(config.choices_column))
    if value is None:
        value = {}
        for letter in _LETTERS:
            if (option := row.column(letter, f"option_{letter}", f"option {letter}", f"choice_{letter}")) is None:
                break
            value[letter] = option
    value = _unpacked(value, row.place) if isinstance(value, str) else value
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # ARC's layout
        value = dict(zip(map(str, value.get("label") or _LETTERS), value["text"], strict=False))
    if isinstance(value, list) and len(value) <= len(_LETTERS):
        value = dict(zip(_LETTERS, value, strict=False))
    if isinstance(value, dict) and len(value) <= len(_LETTERS):
        options = {str(label).upper(): _as_text(text) for label, text in value.items() if text is not None}
        if len(options) != 1 and None not in options.values():
            return {label: _unlabelled(text or "", label) for label, text in options.items()}
    raise UsageError(f'{row.place} has options that are not 2 to 26 texts; write them like ["red", "green"].')


def _unlabelled(option: str, label: str) -> str:
    return re.sub(rf"^\(?{re.escape(label)}\) *(?=\S)", "", option)


def _letter(answer: str, options: dict[str, str], first_choice: int | None, place: str) -> str:
    label, number = answer.strip("(). ").upper(), plain_number(answer)
    texts = [text.casefold() for text in options.values()]
    positions = [str(index + (first_choice or 0)) for index in range(len(options) or len(_LETTERS))]
    if first_choice is not None and number in positions:
        return _LETTERS[positions.index(number)]
    if label in (labels := list(options or _LETTERS)):
        return _LETTERS[labels.index(label)]
    if texts.count(answer.casefold()) == 1:
        return _LETTERS[texts.index(answer.casefold())]
    mend = (
        "set first_choice to 0 or 1, the first option's number" if number.isdecimal() else "write the option's letter"
    )
    raise UsageError(f"{place} has the answer {answer[:60]!r}, which names no single option; {mend}.")


def _unpacked(cell: str, place: str) -> Any:
    """Parse a list that was saved in a table's cell, as JSON or as pandas prints it."""
    check_limits(cell, place)
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            check_limits(value := parse(cell.strip()), place)
            return json.loads(json.dumps(value))
    raise UsageError(f"{place} has {cell[:40]!r} where a list should be; write the list as JSON.")


def _as_text(value: object) -> str | None:
    """Return a scalar as text, without invisible differences: outer and no-break spaces, how accents are stored."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return format(Decimal(repr(value)).normalize(), "f")
    if isinstance(value, str | int):
        return unicodedata.normalize("NFC", str(value)).replace("\N{NO-BREAK SPACE}", " ").strip()
    return None


def plain_number(text: str) -> str:
    """Turn 1,200.0 and 1.2E+03 into 1200. Anything but a number is returned as it is."""
    plain = text.translate(_PLAIN_SIGNS)
    if not _WITH_POINT.fullmatch(plain):
        return text
    digits = format(Decimal(plain.replace(",", "")), "f")
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def read_number_cell(cell: str, decimal_mark: str | None, separator: str, place: str) -> str:
    """Return the cell with a decimal point, or refuse it if its meaning depends on the spreadsheet's locale."""
    plain = cell.strip().translate(_PLAIN_SIGNS)
    if _ACCOUNTANTS_NEGATIVE.fullmatch(plain):
        raise UsageError(f"{place} has the answer {plain!r}, which may be negative; write it like -7 or 7.")
    if _FRACTION_MADE_A_DATE.fullmatch(plain):
        raise UsageError(f"{place} has the answer {plain!r}, a fraction turned into a date; format its column as text.")
    if decimal_mark == "." or not _WITH_COMMA.fullmatch(plain):
        return cell
    if decimal_mark == ",":
        return re.sub("[._ ]", "", plain).replace(",", ".")
    # Semicolons are the separator just where the comma is the decimal mark.
    if (separator == ";" and _THOUSANDS_OR_DECIMALS.fullmatch(plain)) or (
        re.search("[.,]", plain) and not _WITH_POINT.fullmatch(plain.removesuffix("%"))
    ):
        raise UsageError(
            f"{place} has the answer {cell.strip()!r}, whose meaning depends on the decimal mark; "
            'set decimal_mark = "," or decimal_mark = ".".'
        )
    return cell

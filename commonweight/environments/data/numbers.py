"""Gold answers that are numbers, however a person or a spreadsheet has spelled them."""

import re
from decimal import Decimal

from commonweight.errors import UsageError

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


def plain_number(text: str) -> str:
    """Turns 1,200.0 and 1.2E+03 into 1200. Anything but a number is returned as it is."""
    plain = text.translate(_PLAIN_SIGNS)
    if not _WITH_POINT.fullmatch(plain):
        return text
    digits = format(Decimal(plain.replace(",", "")), "f")
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def read_number_cell(cell: str, decimal_mark: str | None, separator: str, place: str) -> str:
    """The cell with a decimal point. Spreadsheets write numbers by their locale, which the file doesn't name."""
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

"""Decides whether an answer equals the gold one. Some answers take for ever, so this runs only in a worker."""

import logging
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

import math_verify
import sympy

from commonweight.environments.grading.extraction import final_answers, gold_answer, stated
from commonweight.errors import RewardError

_DECIMAL = r"-?(?:\d+\.?\d*|\.\d+)"
_ARITHMETIC = re.compile(rf"{_DECIMAL}(?:\s*(?:[-+*]|\\times|\\cdot)\s*{_DECIMAL})+")
_PERCENT = r"\%"
_ROUNDED_TOLERANCE = 1e-4  # relative, so that 0.012346 is 1/81
_EXACT_TOLERANCE = 1e-12

# It warns that its own time limit is off. That one can't stop a long multiplication; killing the worker can.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def is_right(answer_text: str, gold: str) -> bool:
    """Whether the answer equals `gold`, where either may be bare or a worked solution.

    Raises `RewardError` if `gold` holds no mathematics.
    """
    expected = gold_answer(gold)
    if _parse(expected) is None:
        shown = gold if len(gold) <= 60 else f"...{gold[-60:]}"
        raise RewardError(f"The gold answer {shown!r} is not mathematics; write a number, LaTeX or \\text{{words}}.")
    if words := re.fullmatch(r"\\text\{([a-zA-Z ]+)\}", expected):
        given = {each.strip("*. \n").casefold() for each in stated(answer_text) or [answer_text]}
        if given == {words[1].strip().casefold()}:
            return True
    answers = final_answers(answer_text)
    if not answers:
        return False
    # Several answers are right only as ways to write one, or as the members of a gold set.
    return all(_is_equal(answer, expected) for answer in answers) or (
        len(answers) > 1 and _is_equal(", ".join(answers), expected)
    )


def _is_equal(answer: str, gold: str) -> bool:
    if answer == gold:
        return True
    if answer.endswith(_PERCENT) or gold.endswith(_PERCENT):
        if _is_equal(answer.removesuffix(_PERCENT), gold.removesuffix(_PERCENT)):
            return True  # data sets write 25% as 25 about as often as 0.25
    elif re.fullmatch(_DECIMAL, gold):
        if re.fullmatch(_DECIMAL, answer):
            return Decimal(answer) == Decimal(gold)
        if _ARITHMETIC.fullmatch(answer):
            return False  # "3 + 2" leaves the work to us
    ours, theirs = _parse(answer), _parse(gold)
    if ours is None or theirs is None:
        return False
    return bool(math_verify.verify(theirs, ours, timeout_seconds=None)) and not _numbers_differ(ours, theirs)


@lru_cache(maxsize=256)
def _parse(latex: str) -> Any | None:
    latex = re.sub(r"(?<![\d.])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}", latex)
    latex = re.sub(r"(?<=\d)[eE]([-+]?\d+)$", r"\\times 10^{\1}", latex)
    latex = re.sub(r"(?<!\\)sqrt\(([^()]*)\)", r"\\sqrt{\1}", latex)
    latex = re.sub(r"(?<![\\a-z])(?=(?:sin|cos|tan|log|ln|exp|pi)\b)", r"\\", latex)
    found = math_verify.parse(
        f"$${latex.strip().removeprefix('=')}$$",
        [math_verify.LatexExtractionConfig(boxed_match_priority=-1)],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    return found[0] if found else None


def _numbers_differ(answer: Any, gold: Any) -> bool:
    """Whether the numbers in two values differ. math-verify rounds to six places, so to it all tiny ones are equal."""
    tolerance = _ROUNDED_TOLERANCE if answer.has(sympy.Float) != gold.has(sympy.Float) else _EXACT_TOLERANCE
    ours, theirs = _numbers(answer), _numbers(gold)
    if len(ours) != len(theirs):
        return False
    return not all(any(abs(a - b) <= tolerance * abs(b) for a in ours) for b in theirs)


def _numbers(value: Any) -> list[Any]:
    if isinstance(value, sympy.MatrixBase):
        parts = list(value)
    elif isinstance(value, sympy.Equality):
        parts = [value.rhs]
    elif isinstance(value, sympy.Expr):
        number = value.doit().evalf(30)
        return [number] if number.is_number and number.is_finite else []
    else:
        parts = value.args
    return [number for part in parts for number in _numbers(part)]

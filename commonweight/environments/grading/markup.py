"""The places where a text marks something as its answer. Each takes time in proportion to the text."""

import re

_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.DOTALL | re.IGNORECASE)
_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*\{)|\\[{}]|[{}]")
_LEAD_IN = r"\b(?:the )?(?:final )?answer\**+(?: is\b\**:?|:)"
_STATEMENT = re.compile(rf"{_LEAD_IN}[\s*]*+((?:(?!{_LEAD_IN}).)++)", re.IGNORECASE)


def tagged(text: str) -> list[str]:
    return [content.strip() for content in _TAG.findall(text) if content.strip()]


def boxed(text: str) -> list[str]:
    """Of boxes within boxes, the innermost."""
    boxes: list[str] = []
    start, depth = None, 0
    for brace in _BRACE.finditer(text):
        if brace["box"]:
            start, depth = brace.end(), 0
        depth += 1 if brace["box"] else {"{": 1, "}": -1}.get(brace[0], 0)
        if start is not None and depth == 0:
            boxes.append(text[start : brace.start()].strip())
            start = None
    return [box for box in boxes if box]


def stated(text: str) -> list[str]:
    """All that is given in the most explicit form used: tags, boxes, or the rest of the line after "the answer is"."""
    boxes = (re.sub(r"\\(?:text[a-z]*|math[a-z]{2})\{([^{}]*)\}", r"\1", box) for box in boxed(text))
    return tagged(text) or list(boxes) or _STATEMENT.findall(text)

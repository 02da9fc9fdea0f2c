"""Extracts the final answer from a text. It never sees the gold answer, so guessing widely gains nothing."""

import re
import unicodedata
from functools import lru_cache

_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.DOTALL | re.IGNORECASE)
_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*\{)|\\[{}]|[{}]")
_LEAD_IN = r"\b(?:the )?(?:final )?answer\**+(?: is\b\**:?|:)"
_STATEMENT = re.compile(rf"{_LEAD_IN}[\s*]*+((?:(?!{_LEAD_IN}).)++)", re.IGNORECASE)

_SIGNS = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}\N{NON-BREAKING HYPHEN}", "-")
    | dict.fromkeys("\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}\N{DOT OPERATOR}", "*")
    | dict.fromkeys("\N{DIVISION SIGN}\N{FRACTION SLASH}\N{DIVISION SLASH}", "/")
    | dict.fromkeys("€£¥₹¢°`")
    | {"π": r"\pi ", "∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "±": r"\pm ", "≈": "=", "\N{UNION}": r"\cup "}
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"<<[^<>\n]*>>|\\\$|\\!", ""),  # GSM8K's calculator notes, dollars, negative space
        (r"[ \t]+", " "),
        (r"(?<=\d)(?:\{,\}|\\,)(?=\d{3})", ","),
        (r"√\s*(?:\(([^()]*)\)|([\d.]*\w))", r"\\sqrt{\1\2}"),
        (r"(?<=[\d)])\*\*(?=[\d(])", "^"),
        (r"(?<=\d) x (?=\d)", " * "),
        (r"(?<=\d)\s*(?:\\?%|per ?cent\b)", r"\\%"),
    )
]

_FUNCTION = r"(?:(?:arc)?(?:sin|cos|tan)|cot|sec|csc|log|exp|sqrt)\b"
_SHORT_WORD = r"(?:[ao]n|[ai][st]|[bhw]e|[dnst]o|o[fr]|i[fn]|by|[ckm]m|[km]g|ft|lb|oz|ml|hr)\b"
_WORD = rf"(?<![\\a-zA-Z{{])(?i:(?!{_FUNCTION})[a-z]{{3}}|{_SHORT_WORD})"
_TEXT = r"\\(?:text[a-z]*|mathrm|mbox|operatorname)\s*\{[^{}]*\}"
_FORMULA = rf"(?:{_TEXT}|(?!{_WORD})[^$\n])++"
# Prose between two dollar signs, or a digit after the second, shows that they are money.
_DOLLARS = re.compile(rf"\$\$([^$]+)\$\$|\$({_FORMULA})\$(?!\d)|\$")
_THOUSANDS = re.compile(r"([(\[]\d+,[1-9]\d\d[)\]])|(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")

_NUMBER = r"(?:\d+ \d+/\d+|(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?)(?:\\%)?"
_BRACES = r"\{(?:[^{}]|\{[^{}]*\})*+\}"
_COMMAND = rf"\\(?:[dt]?frac|sqrt|pi)(?![a-z])(?:{_BRACES})*"
_OPERAND = rf"-?(?:{_NUMBER}|{_COMMAND})(?: ?{_COMMAND})*(?:\^(?:{_BRACES}|-?\d+))*"
_VALUE = re.compile(
    r"\\\((?P<inline>.{1,1000}?)\\\)|\\\[(?P<display>(?s:.{1,1000}?))\\\]"
    r"|(?P<tuple>[(\[]-?[\d./]+(?:, ?-?[\d./]+)+[)\]])"
    rf"|(?<![\w^])(?<!\^\{{)(?P<plain>{_OPERAND}(?: *(?:[-+*/=]|\\times|\\cdot|\\div) *{_OPERAND})*)"
)
_MARKERS = [
    re.compile(r"####(?=[^\n]*\Z|[^a-zA-Z\n]+\n)"),  # elsewhere it is a Markdown heading
    re.compile(r"final answer\**(?: is\b\**:?|:|(?=\n))", re.IGNORECASE),
    re.compile(r"answer\**(?: is\b\**:?|:)", re.IGNORECASE),
]
_SENTENCE = re.compile(r"[\s*]*+((?:\\\[(?s:.{1,1000}?)\\\]|(?![.?]\s).){0,300})")
_BOLD = re.compile(r"\*\*(.+?)\*\*")
_OR = re.compile(r"(?: ?[a-z]+){0,2}[\s,.?(]*\b(?:or|maybe|perhaps|possibly)\b(?:[\s,]+[a-z']+){0,3}[\s=]*", re.I)
_AND = re.compile(r"(?: ?(?P<unit>[a-z]+))??(?:[\s,;]|\band\b|\n[-*] )*", re.IGNORECASE)
_WORKING = re.compile(r"(?!\s*[a-zA-Z]\s*=[^=]*$).*=", re.DOTALL)  # an equation other than "x = 3"
_ONE_WORD = re.compile(r"[a-zA-Z]+")
_MISSING = re.compile(r"nan|null|n/a|#[a-z/0]+[!?]?", re.IGNORECASE)  # as pandas and spreadsheets write it


def tagged(text: str) -> list[str]:
    """Return the contents of the <answer> tags."""
    return [content.strip() for content in _TAG.findall(text) if content.strip()]


def boxed(text: str) -> list[str]:
    """Return the contents of the boxes; of boxes within boxes, the innermost."""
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
    """Return the answers in the most explicit form used: tags, boxes, or the line's rest after "the answer is"."""
    boxes = (re.sub(r"\\(?:text[a-z]*|math[a-z]{2})\{([^{}]*)\}", r"\1", box) for box in boxed(text))
    return tagged(text) or list(boxes) or _STATEMENT.findall(text)


def final_answers(text: str) -> list[str]:
    """Return the text's mathematical answers as LaTeX: usually one, but several if it lists several.

    Only what is in <answer> tags is read, if there are any. The most explicit form wins: boxes, then `####`, then "the
    final answer is", then "the answer is", then the last value in the text, unless another in its sentence is in bold.
    """
    text = _normalize("\n".join(tagged(text)) or text)
    answers = _boxes(text)
    for marker in _MARKERS:
        answers = answers or [each for match in marker.finditer(text) for each in _stated(text, match.end())]
    return list(dict.fromkeys(answer.strip() for answer in answers or _as_formula(text) or _concluded(text)))


def holds_gold_answer(text: str) -> bool:
    """Whether `text` can serve as a gold answer. It is quick enough for every row of a large data set."""
    return not _MISSING.fullmatch(text) and bool(re.search("[0-9]", text) or gold_answer(text))


@lru_cache(maxsize=256)
def gold_answer(text: str) -> str:
    """Return a bare answer or a worked solution's as LaTeX, or nothing. One word, like Monday, is an answer."""
    return ", ".join(final_answers(text)) or (rf"\text{{{text}}}" if _ONE_WORD.fullmatch(text) else "")


def _normalize(text: str) -> str:
    text = re.sub(r"(?<=\d)[\u00a0\u2009\u202f](?=\d{3})", ",", text)
    text = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", text)
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)
    text = unicodedata.normalize("NFKC", text).translate(_SIGNS).replace("\r\n", "\n")
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = _THOUSANDS.sub(lambda match: match[1] or match[0].replace(",", ""), text)  # but (1,100) is an interval
    return _DOLLARS.sub(lambda m: rf"\[{m[1]}\]" if m[1] else rf"\({m[2]}\)" if m[2] else "", text).strip()


def _boxes(text: str) -> list[str]:
    return [each for box in boxed(text) for each in _as_formula(box) or _concluded(box) or [box]]


def _as_formula(text: str) -> list[str]:
    """Return [text] if it is LaTeX with no delimiters or prose. Bare numbers are left to be read as a list."""
    text = text.strip("*. ")
    if re.fullmatch(_FORMULA, text) and re.search(r"[a-zA-Z(\[{!]", text) and not re.search(r"(?<!\\)\\[(\[]", text):
        return [text]
    return []


def _stated(text: str, start: int) -> list[str]:
    match = _SENTENCE.match(text, start)
    assert match
    sentence = match[1].replace("**", "")
    if formula := _as_formula(sentence):
        return formula
    # In "the answer is 3 apples + 2 apples = 5 apples", the first value is only working.
    if re.search(r"[a-z)] *= *-?\d", sentence) and not re.search(r"[,;]|\b(?:as|because|since)\b", sentence):
        return _concluded(sentence)
    lists = _lists(sentence)
    return lists[0] if lists else []


def _concluded(text: str) -> list[str]:
    for sentence in reversed(re.split(r"(?<=[.?!])\s|\n", text)):
        bold = [each for span in _BOLD.findall(sentence) if not span.endswith(":") for each in _lists(span)]
        if len(bold) == 1 and "=" not in sentence.rpartition("**")[2]:
            plain = _lists(sentence.replace("**", ""))
            return next((each for each in plain if bold[0][0] in each), bold[0])  # with any that are listed beside it
        if _VALUE.search(sentence):
            break
    lists = _lists(text.replace("**", ""))
    return lists[-1] if lists else []


def _lists(text: str) -> list[list[str]]:
    """Return the values in `text`, grouped where they are offered side by side."""
    lists: list[list[str]] = []
    previous = None
    for match in _VALUE.finditer(text):
        value = match["plain"].rpartition("=")[2] if match["plain"] else match[match.lastgroup or 0]
        if previous and _are_listed(text, previous, match):
            lists[-1].append(value)
        else:
            lists.append([value])
        previous = match
    return lists


def _are_listed(text: str, first: re.Match[str], second: re.Match[str]) -> bool:
    gap = text[first.end() : second.start()]
    if _OR.fullmatch(gap):
        return True
    joint = _AND.fullmatch(gap)
    if not joint or any(_WORKING.match(match[match.lastgroup or 0]) for match in (first, second)):
        return False
    # "3 apples, 5 apples" is a list, but "after 3 days, 5 apples" is not.
    return text[second.end() :].lstrip().startswith(joint["unit"] or "")

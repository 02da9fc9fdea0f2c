"""Reads a row in MBPP's layout or HumanEval's, and finds the program in an answer."""

import ast
import builtins
import re
import symtable
import sys
import textwrap
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from commonweight.environments.rows import Row
from commonweight.errors import UsageError

_FENCE = re.compile(r"``` ?([\w+-]*)[ \t\r]*\n(.*?)(?:^[ \t]*```|```[ \t\r]*$|\Z)", re.MULTILINE | re.DOTALL)
_PYTHON = ("", "py", "python", "python3")


@dataclass(frozen=True)
class Exercise:
    """A row's hidden tests.

    `tests` run after `helpers`, and take only `names` from the program. `stub` is what HumanEval's answers complete.
    `hint` follows the row's prompt. It gives away at most the first test, and never the only one.
    """

    tests: str
    helpers: str
    names: list[str]
    stub: str = ""
    hint: str = ""

    def readings(self, answer: str) -> list[str]:
        """Return the programs that `answer` may mean, likeliest first."""
        blocks = [code for language, code in _FENCE.findall(answer) if language.lower() in _PYTHON and code.strip()]
        unfenced = answer.partition("```")[0]  # the prompt may have opened the block
        # A model often follows its program with an example of its use, or corrects itself.
        name = f"(?:{'|'.join(self.names)})"
        defines = re.compile(rf"\b(?:def|class) +{name}\b|^{name} *=(?!=)", re.MULTILINE)
        code = next(filter(defines.search, [*reversed(blocks), unfenced]), [*blocks, unfenced][0])
        whole = textwrap.dedent(code)
        if not self.stub:
            return [whole]
        if defines.search(code):
            return [self.stub + whole, whole]
        # A bare body, which may have lost its first line's indentation, or all of it.
        return [self.stub + code, f"{self.stub}    {code.lstrip()}", self.stub + textwrap.indent(whole, "    ")]


def read_exercise(row: Row, prompt_column: str | None = None) -> Exercise:
    try:
        with warnings.catch_warnings(action="ignore"):  # of "\d" and the like, in code that isn't ours
            if row.column("test_list") is not None:
                return _read_mbpp(row)
            if row.column("test") is not None and row.column("entry_point") is not None:
                return _read_human_eval(row, prompt_column or "prompt")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UsageError(f"{row.place} has tests that can't be used ({error}); mend them.") from None
    raise UsageError(
        f"{row.place} has no tests (its columns: {', '.join(map(repr, row.fields))}); give it a list of asserts under "
        "'test_list', as MBPP does, or 'test' and 'entry_point', as HumanEval does."
    )


def _read_mbpp(row: Row) -> Exercise:
    cases = _sources(row, "test_list")
    imports = "\n".join(_sources(row, "test_imports"))
    tests = "\n".join([*_sources(row, "test_setup_code"), *cases])
    if re.search(r"^from \S+ import \*", f"{imports}\n{tests}", re.MULTILINE):
        raise ValueError("`import *` hides which names are the program's")
    modules, free = _undefined_names(f"{imports}\n{tests}")
    # The tests keep their own `abs` and `sorted`, unless a built-in's name is all that they could be testing.
    names = [name for name in free if not hasattr(builtins, name)] or _called_first(cases[0], free)
    if not names:
        raise UsageError(f"{row.place} has tests that call nothing of the program's; make them call it by name.")
    hint = f"Define {', '.join(f'`{name}`' for name in names)} in a Python code block."
    if len(cases) > 1:
        hint += f" It must pass tests like this one:\n{cases[0]}"
    return Exercise(tests, "\n".join([imports, *modules]), names, hint=hint)


def _read_human_eval(row: Row, prompt_column: str) -> Exercise:
    entry_point = "".join(_sources(row, "entry_point")).strip()
    if not entry_point.isidentifier():
        raise UsageError(f"{row.place} has an entry_point that is no Python name; give the function's name.")
    test = "\n".join(_sources(row, "test"))
    if not any(isinstance(node, ast.FunctionDef) and node.name == "check" for node in ast.parse(test).body):
        raise UsageError(f"{row.place} has a 'test' that defines no check(candidate); put the asserts in one.")
    stub = _stub(row.column(prompt_column), entry_point)
    tests = f"{test}\ncheck({entry_point})"
    modules, free = _undefined_names(f"{stub}\n{tests}")
    names = [entry_point, *(name for name in free if not stub and name != entry_point and not hasattr(builtins, name))]
    hint = f"Write the whole function `{entry_point}` in a Python code block."
    return Exercise(tests, "\n".join([stub, *modules]), names, stub, hint)


def _stub(prompt: object, entry_point: str) -> str:
    """Return the prompt as a program that runs, if it is the start of one and not prose."""
    if isinstance(prompt, str) and re.search(rf"^def {entry_point}\b", prompt, re.MULTILINE):
        for ending in ("\n", "\n    pass\n"):
            try:
                ast.parse(prompt.rstrip() + ending)
            except SyntaxError:
                continue
            return prompt.rstrip() + ending
    return ""


def _sources(row: Row, column: str) -> list[str]:
    value = row.column(column)
    if isinstance(value, str) and value.lstrip().startswith("[") and column.endswith(("_list", "_imports")):
        value = ast.literal_eval(value.strip())  # a list, as a CSV file holds one
    sources = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(source, str) for source in sources):
        raise UsageError(f"{row.place} has something other than Python source under {column!r}; write it as text.")
    return [textwrap.dedent(source).strip() for source in sources]


def _undefined_names(source: str) -> tuple[list[str], list[str]]:
    """Return imports for the standard modules that `source` uses without one, and its other undefined names."""
    compile(source, "tests", "exec")
    if "assert" not in source and "raise" not in source:
        raise ValueError("they assert nothing")
    symbols = list(_global_symbols(symtable.symtable(source, "tests", "exec")))
    defined = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    free = {symbol.get_name() for symbol in symbols} - defined
    owners = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute))
    modules = {owner.id for owner in owners if isinstance(owner, ast.Name)} & free & sys.stdlib_module_names
    return [f"import {module}" for module in sorted(modules)], sorted(free - modules)


def _global_symbols(table: symtable.SymbolTable) -> Iterator[symtable.Symbol]:
    yield from (symbol for symbol in table.get_symbols() if symbol.is_global())
    for child in table.get_children():
        yield from _global_symbols(child)


def _called_first(test: str, names: list[str]) -> list[str]:
    called = (node.func for node in ast.walk(ast.parse(test)) if isinstance(node, ast.Call))
    return [function.id for function in called if isinstance(function, ast.Name) and function.id in names][:1]

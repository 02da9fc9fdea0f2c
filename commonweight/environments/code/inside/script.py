"""Runs code as a notebook's cell: the value of a last expression is printed."""

import ast
import sys
from types import ModuleType

_FILE = "<code>"


def main(code: str) -> int:
    module = sys.modules["__main__"] = ModuleType("__main__")
    try:
        tree = ast.parse(code, _FILE)
        last = [tree.body.pop()] if tree.body and isinstance(tree.body[-1], ast.Expr) else []
        exec(compile(tree, _FILE, "exec"), vars(module))
        exec(compile(ast.Interactive(last), _FILE, "single"), vars(module))
    except Exception as error:
        import traceback  # slow, and most runs don't need it

        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != _FILE:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0

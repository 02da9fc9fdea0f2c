"""Loads the operator's own Python files, checks what they return, and says where they failed."""

import importlib.util
import math
import sys
import traceback
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from commonweight.errors import UsageError

MAX_REWARD = 1e30  # so that sums over a step's turns and episodes fit a float32, and their squares a float64
USABLE_REWARD = f"a number within ±{MAX_REWARD:g}"


def load_module(path: Path) -> ModuleType:
    """Import the Python file at `path`, which may import the modules beside it."""
    if not path.is_file():
        raise UsageError(f"There is no file {path}; check the path.")
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    loader = SourceFileLoader(f"user_{path.stem}" if path.stem in sys.modules else path.stem, str(path))
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UsageError(f"Loading {path} raised {describe(error, path)}; mend the file.") from None
    return module


def is_usable_reward(value: Any) -> bool:
    """Whether `value` is a number within ±`MAX_REWARD`, which may be NumPy's or PyTorch's."""
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        return math.fabs(value) <= MAX_REWARD
    return False


def describe(error: BaseException, path: Path) -> str:
    """Return text like "KeyError ('answer') at line 7", where that is the last line of `path` that ran."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    detail = " ".join(str(error).split())[:300]
    return type(error).__name__ + (f" ({detail})" if detail else "") + (f" at line {lines[-1]}" if lines else "")

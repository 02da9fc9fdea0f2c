"""Importing torch takes seconds and hundreds of megabytes, so only the processes that compute may do it."""

import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROMISE = "does not import torch"
ENTRY_POINTS = ["commonweight.cli.main", "commonweight.coordinator.launch", "commonweight.node.daemon"]

IMPORT_EACH = """
import importlib, sys
for module in sys.argv[1:]:
    importlib.import_module(module)
    assert "torch" not in sys.modules, f"{module} imports torch"
"""


def modules_that_promise():
    for path in sorted((ROOT / "commonweight").rglob("*.py")):
        docstring = ast.get_docstring(ast.parse(path.read_text())) or ""
        if PROMISE in " ".join(docstring.split()):
            yield ".".join(path.relative_to(ROOT).with_suffix("").parts)


def test_the_coordinator_the_node_and_every_module_that_says_so_import_no_torch():
    promised = list(modules_that_promise())
    assert "commonweight.rollout.interface" in promised
    subprocess.run([sys.executable, "-c", IMPORT_EACH, *promised, *ENTRY_POINTS], cwd=ROOT, check=True)

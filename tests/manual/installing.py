"""A plain install of the wheel, made offline: its dependencies are links to those of the tests' own environment."""

import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from tests.manual.pages import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def install_wheel(folder):
    """Returns the new environment's `bin` and `site-packages`. It has no extra, and nothing from the checkout."""
    source, environment = folder / "source", folder / "environment"
    shutil.copytree(ROOT / "commonweight", source / "commonweight", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    _pip("wheel", "--no-deps", "--no-index", "--no-build-isolation", "--wheel-dir", folder, source)
    shutil.rmtree(source)

    venv.create(environment, symlinks=True)
    _pip("--python", environment / "bin/python", "install", "--no-deps", "--no-index", *folder.glob("*.whl"))
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))
    for distribution in _with_dependencies(PROJECT["dependencies"]):
        for name in {path.partition("/")[0] for path in _recorded_paths(distribution)} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(distribution.locate_file(name))
    return environment / "bin", packages


def _pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--quiet", "--no-cache-dir"], check=True)


def _recorded_paths(distribution):
    return (line.partition(",")[0].strip('"') for line in distribution.read_text("RECORD").splitlines())


def _with_dependencies(requirements):
    found, waiting = {}, [Requirement(text) for text in requirements]
    while waiting:
        wanted = waiting.pop()
        distribution = metadata.distribution(wanted.name)
        for extra in ("", *wanted.extras):
            if (distribution.name, extra) not in found:
                found[distribution.name, extra] = distribution
                needed = map(Requirement, distribution.requires or [])
                waiting += [each for each in needed if not each.marker or each.marker.evaluate({"extra": extra})]
    return found.values()

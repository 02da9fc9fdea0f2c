"""`init`."""

import os
import shlex
import shutil
from argparse import Namespace
from pathlib import Path

from commonweight import demo
from commonweight.cli.output import print_table
from commonweight.demo.problems import DATA_FILES, write_data
from commonweight.errors import UsageError
from commonweight.runtime.files import writing_to

_TEMPLATES = {"run.toml": "starter.toml", "rewards.py": "starter_rewards.py"}


def init(options: Namespace) -> None:
    folder: Path = options.folder
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file; name a folder.")
    names = [*_TEMPLATES, *DATA_FILES]
    if taken := [name for name in names if os.path.lexists(folder / name)]:
        raise UsageError(f"{folder / taken[0]} already exists, and nothing was written; name another folder.")
    with writing_to(folder):
        write_data(folder, seed=0)
        for name, template in _TEMPLATES.items():
            shutil.copyfile(Path(demo.__file__).with_name(template), folder / name)

    config, run = (shlex.quote(str(folder / name)) for name in ("run.toml", "runs/first"))
    print(f"Wrote {', '.join(names)} to {folder.resolve()}. Next:")
    print_table(
        [
            (f"  commonweight check {config}", "# can it learn, and what does it need?"),
            (f"  commonweight run {config} --dir {run} --local-nodes 1", "# train"),
        ]
    )

"""The guides' own commands, from a plain install of the wheel and outside the checkout."""

import json
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from tests.commands import wait_until
from tests.manual.installing import install_wheel
from tests.manual.pages import ROOT, commands
from tests.tiny import tiny_model
from tests.toy import WORDS, toy_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class User(ExitStack):
    """Types commands in a folder of their own. `words` fills in what a guide writes in capitals."""

    def __init__(self, programs, folder):
        super().__init__()
        self.folder, self.words, self._program = folder, {"RUN": "runs/first"}, programs / "commonweight"
        self._environment = {"PATH": os.defpath, "HOME": str(folder), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}

    def start(self, arguments):
        log = self.folder / f"{arguments[0]}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                [self._program, *(self.words.get(word, word) for word in arguments)],
                cwd=self.folder,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=file,
                text=True,
            )
        process.log = log.read_text
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def run(self, arguments):
        return output_of(self.start(arguments))


def output_of(process):
    output = process.stdout.read()
    assert process.wait() == 0 and "Traceback" not in process.log(), process.log()
    return output


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return install_wheel(tmp_path_factory.mktemp("install"))


def test_the_wheel_holds_every_file_of_the_package_and_is_all_that_can_be_imported(installed, tmp_path):
    programs, packages = installed
    assert files_in(packages / "commonweight") == files_in(ROOT / "commonweight")

    probe = "from importlib.util import find_spec as f; print(f('commonweight').origin, f('pytest'), f('accelerate'))"
    found = subprocess.check_output([programs / "python", "-c", probe], cwd=tmp_path, env={}, text=True)
    assert found.split() == [str(packages / "commonweight/__init__.py"), "None", "None"]


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def test_an_operator_a_volunteer_and_an_auditor_follow_their_guides(installed, tmp_path):
    # A folder comes before a hub id of the same name, so what `init` writes needs no editing.
    tiny_model("llama", vocab_size=len(WORDS), initializer_range=0.02).save_pretrained(tmp_path / MODEL)
    toy_tokenizer().save_pretrained(tmp_path / MODEL)
    init, check, run, export, evaluate = commands("docs/operator.md", under="operators-guide")

    with User(installed[0], tmp_path) as user:
        user.run(init)
        assert "signal" in user.run(check)
        train_with_a_volunteer(user, run[: run.index("--local-nodes")])
        user.run(export)
        assert Path(tmp_path, export[-1], "config.json").exists()
        assert "accuracy" in user.run(evaluate)

        (result, *_) = json.loads(user.run(["proof", "list", "RUN", "--json"]))
        user.words |= {"ID": result["id"], "PEER": result["node"]}
        *_, verdict = map(user.run, commands("docs/auditor.md", under="auditing-a-run"))
        assert verdict.startswith("valid")
        members, *_ = map(user.run, commands("docs/operator.md", under="who-takes-part"))
        assert result["node"] in members


def train_with_a_volunteer(user, run):
    coordinator = user.start(run)
    user.words["INVITE"] = coordinator.stdout.readline().strip()
    assert user.words["INVITE"], coordinator.log()
    address = coordinator.log().partition("The dashboard is at ")[2].split()[0]
    for name in ("", "main.js", "plotly.min.js", "api/overview"):
        httpx.get(address + name, timeout=120, trust_env=False).raise_for_status()

    node = user.start(next(each for each in commands("docs/volunteer.md") if each[0] == "node"))
    wait_until(lambda: coordinator.poll() is not None or node.poll() is not None)
    output_of(node)
    output_of(coordinator)
    status, home = (json.loads(user.run(["status", folder, "--json"])) for folder in ("RUN", "~/.commonweight/node"))
    assert status["state"] == "finished" and status["nodes"][0]["credit"] == home["credit"] > 0

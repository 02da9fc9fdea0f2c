"""Commands on a real disk that has no room: a small tmpfs, in a mount namespace of the test's own."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from commonweight.ledger.reader import read_ledger
from commonweight.protocol.ids import Identity
from commonweight.protocol.invite import Invite
from tests.commands import _SETTINGS, Daemon, wait_until

STORED = Path(__file__).parents[1] / "stored" / "format-1"
PEER = Identity.generate().peer_id
INVITE = Invite(bytes(32), bytes(16), [f"/ip4/127.0.0.1/tcp/1/p2p/{PEER}"])


class Disk:
    """Commands that it starts see it at `path`, and the test sees it at `contents`."""

    def __init__(self, path, holder):
        self.path = path
        self.contents = Path(f"/proc/{holder.pid}/root{path}")
        self._enter = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"]

    def fill(self, leaving=0):
        with suppress(OSError), (self.contents / "filler").open("ab", buffering=0) as filler:
            while True:
                filler.write(bytes(1 << 20))
        os.truncate(filler.name, os.path.getsize(filler.name) - leaving)

    def start(self, *arguments, **environment):
        return subprocess.Popen(
            [*self._enter, sys.executable, "-m", "commonweight", *map(str, arguments)],
            env=os.environ | _SETTINGS | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )


@pytest.fixture
def disk(tmp_path):
    (path := tmp_path / "disk").mkdir()
    script = 'exec unshare -rm sh -c "mount -t tmpfs -o size=64m none $0 && echo mounted && exec cat"'
    with subprocess.Popen(["sh", "-c", script, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs unshare, and permission to create user namespaces")
        yield Disk(path, holder)


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


def assert_names(command, folder):
    try:
        _, log = command.communicate(timeout=400)
    finally:
        command.kill()
    assert command.returncode == 1 and "Traceback" not in log, log
    assert log.splitlines()[-1].startswith(f"error: The disk of {folder}") and "is full; make room" in log, log


@pytest.mark.parametrize(
    ("arguments", "kib_left"),
    [
        ("init {out}", 0),
        ("demo --dir {out}", 0),
        ("export {run} {out}", 0),
        ("export {run} {out}", 32),
        ("audit {run} --export {out}", 0),
        ("audit {run} --export {out}", 32),
        ("audit {run} --export {out}", 128),
        ("proof export {run} {result} {out}/one.proof", 0),
        ("node {invite} --home {out}", 4),
        ("node {invite} --home {out}", 48),
    ],
)
def test_a_command_names_the_folder_that_it_could_not_write(disk, stored, arguments, kib_left):
    with read_ledger(stored / "run") as ledger:
        result, _ = next(ledger.results())
    disk.fill(leaving=kib_left << 10)
    out = disk.path / "out"
    assert_names(disk.start(*arguments.format(out=out, run=stored / "run", result=result, invite=INVITE).split()), out)


@pytest.mark.parametrize(("arguments", "kib_left"), [("status {run}", 0), ("peers allow {run} {peer}", 32)])
def test_a_ledger_on_a_full_disk_is_not_called_damaged(disk, stored, arguments, kib_left):
    shutil.copytree(stored / "run", disk.contents / "run")
    disk.fill(leaving=kib_left << 10)
    assert_names(disk.start(*arguments.format(run=disk.path / "run", peer=PEER).split()), disk.path / "run")


def test_the_trainers_process_names_the_folder_of_a_policy(disk, stored):
    disk.fill(leaving=16 << 10)  # enough for the data's rows
    assert_names(disk.start("eval", stored / "run.toml", TMPDIR=str(disk.path)), disk.path)


def test_a_replay_names_the_temporary_folder(disk, stored):
    disk.fill(leaving=4 << 10)
    command = disk.start("proof", "verify", stored / "one.proof", "--weights", stored / "run", TMPDIR=str(disk.path))
    assert f"The disk of {disk.path}" in command.communicate()[0]


def test_a_run_names_its_folder_when_the_disk_fills_at_once(disk, stored):
    with disk.start("run", stored / "run.toml", "--dir", disk.path / "run") as run:
        try:
            invite = run.stdout.readline().strip()
            wait_until((disk.contents / "run" / "store-index.json").exists, run)
            disk.fill()
            with Daemon(stored / "node.log", "node", invite, "--home", stored / "new-home"):
                assert_names(run, disk.path / "run")
        finally:
            run.kill()

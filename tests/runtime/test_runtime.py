import asyncio
import os
import signal
from pathlib import Path

import pytest

from commonweight.errors import InterruptedCallError, UsageError, WorkerError
from commonweight.runtime.files import is_locked, lock_folder
from commonweight.runtime.terminal import printable
from commonweight.runtime.workers import Worker

SERVICE = """
import os
from pathlib import Path
from commonweight.errors import UsageError
from commonweight.runtime.workers import raise_if_interrupted

class Counter:
    def __init__(self, count: int): self.count = count
    def add(self, amount: int): self.count += amount; return self.count
    def pid(self): return os.getpid()
    def refuse(self): raise UsageError("No.")
    def divide(self): return 1 / 0
    def spin(self, started: Path):
        started.touch()
        while True: raise_if_interrupted()
"""


@pytest.fixture
async def worker(tmp_path, monkeypatch):
    (tmp_path / "service.py").write_text(SERVICE)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(Path(__file__).parents[2])]))
    async with Worker("counter", "service:Counter", 10) as started:
        yield started


async def test_errors_keep_their_kind_and_the_worker_its_state(worker):
    await worker.call("add", 1)
    with pytest.raises(UsageError, match=r"^No\.$"):
        await worker.call("refuse")
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        await worker.call("divide")
    assert await worker.call("add", 1) == 12


async def test_a_killed_worker_is_never_replaced_unnoticed(worker):
    os.kill(await worker.call("pid"), signal.SIGKILL)
    for cause in ("was killed", "not running"):
        with pytest.raises(WorkerError, match=cause):
            await worker.call("add", 1)
    await worker.start()
    assert await worker.call("add", 1) == 11


async def test_an_interrupted_call_leaves_the_worker_usable(worker, tmp_path):
    spinning = asyncio.create_task(worker.call("spin", tmp_path / "started"))
    while not (tmp_path / "started").exists():
        await asyncio.sleep(0.01)
    worker.interrupt()
    with pytest.raises(InterruptedCallError):
        await spinning
    assert await worker.call("add", 1) == 11


def test_a_folder_has_one_user_at_a_time(tmp_path):
    with lock_folder(tmp_path, "wait"):
        assert is_locked(tmp_path)
        with pytest.raises(UsageError, match="Another process is using"), lock_folder(tmp_path, "wait"):
            pass
    assert not is_locked(tmp_path)


def test_text_cannot_steer_the_terminal():
    assert printable("é\x1b[2J\r\n\u202e\x9b") == "é\\x1b[2J\\r\\n\\u202e\\x9b"

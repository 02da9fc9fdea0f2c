"""The sandbox's walls and limits, seen through the Python tool."""

import asyncio
import os
import shutil
import socket
import sys
from pathlib import Path

import psutil
import pytest

from commonweight.environments.agents.tool_calls import ToolError
from commonweight.environments.code.sandbox import MAX_OUTPUT_BYTES, PythonTool, sandboxed
from commonweight.environments.config import EnvironmentConfig, SandboxConfig
from commonweight.errors import RewardError
from tests.commands import is_alive, wait_until

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")

PATIENT = SandboxConfig(cpu_seconds=60)


def tool(timeout_s=180, **limits):
    sandbox = SandboxConfig(**{"cpu_seconds": 60} | limits)
    return PythonTool(EnvironmentConfig(kind="tools", data="rows.jsonl", tool_timeout_s=timeout_s, sandbox=sandbox))


async def python(code, **limits):
    return await tool(**limits).call("python", {"code": code})


async def error_of(code, **limits):
    with pytest.raises(ToolError) as error:
        await python(code, **limits)
    return str(error.value)


async def test_prints_and_a_last_expression_come_back():
    assert await python("print('é'); 6 * 7") == "é\n42"
    assert await python("x = 1") == "The program printed nothing."


async def test_the_standard_library_works():
    modules = "asyncio, dataclasses, datetime, decimal, hashlib, heapq, random, statistics, unittest, uuid, zlib"
    assert await python(f"import {modules}\nasyncio.run(asyncio.sleep(0.01, 'done'))") == "'done'"


async def test_an_error_shows_only_the_programs_own_lines():
    text = await error_of("x = 1\n1 / 0")
    assert text.endswith("ZeroDivisionError: division by zero") and "line 2" in text and "inside" not in text
    assert "SyntaxError" in await error_of("def (")
    assert await error_of("import os; os._exit(3)") == "The program exited with status 3."


async def test_our_files_and_variables_are_out_of_sight(tmp_path, monkeypatch):
    (tmp_path / "key").write_text("secret")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("A_TOKEN", "secret")
    assert "FileNotFoundError" in await error_of(f"open({str(tmp_path / 'key')!r})")
    assert "secret" not in await python("import os; os.environ")
    top = await python("import os; print(*os.listdir('/'), *os.listdir('/usr'), *os.listdir('/dev'))")
    assert set(top.split()) <= {"dev", "null", "lib", "lib64", "python", "sandbox", "usr"}


@pytest.mark.parametrize("code", ["open('/scratch', 'w')", "open('/dev/scratch', 'w')", "os.write(0, bytes(9999))"])
async def test_nothing_can_be_written(code):
    text = await error_of(f"import os\n{code}")
    assert "Read-only file system" in text or "Operation not permitted" in text


async def test_a_server_of_ours_cannot_be_reached():
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert "PermissionError" in await error_of(f"import socket; socket.socket().connect({server.getsockname()})")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("code", "refusal"),
    [
        ("import os; os.fork()", "PermissionError"),
        ("import subprocess, sys; subprocess.run([sys.executable, '-V'])", "PermissionError"),
        ("import threading; threading.Thread().start()", "can't start new thread"),
        ("bytearray(200_000_000)", "MemoryError"),
        ("import mmap; mmap.mmap(-1, 200_000_000)", "Cannot allocate memory"),
        ("import os; os.memfd_create('more')", "PermissionError"),
        ("import os; [os.pipe() for _ in range(100)]", "Too many open files"),
        ("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))", "not allowed to raise"),
    ],
)
async def test_limits_on_processes_and_memory(code, refusal):
    assert refusal in await error_of(code, memory_mb=128)


async def test_memory_within_the_limit_is_granted():
    assert await python("len(bytearray(200_000_000))", memory_mb=400) == "200000000"


async def test_limits_on_time():
    assert "limit on time" in await error_of("while True: pass", cpu_seconds=1)
    assert "limit on time" in await error_of("import time; time.sleep(1000)", timeout_s=0.2)
    assert await python("import resource; resource.getrlimit(resource.RLIMIT_CPU)") == "(60, 61)"


async def test_waiting_for_a_core_costs_no_time(monkeypatch):
    async with sandboxed("script", {"code": "import time; time.sleep(1); 'done'"}, PATIENT) as sandbox:
        monkeypatch.setattr(sandbox, "queued_s", lambda: 300)
        assert (await sandbox.outcome(timeout_s=0.01)).output == "'done'\n"


async def test_limit_on_output():
    text = await error_of("while True: print('x' * 10_000)")
    assert "limit on output" in text[:60] and len(text) < MAX_OUTPUT_BYTES + 100


async def test_leaving_a_sandbox_ends_its_processes():
    before = set(psutil.Process().children(recursive=True))
    async with sandboxed("script", {"code": "import time; time.sleep(1000)"}, PATIENT):
        processes = set(psutil.Process().children(recursive=True)) - before
    assert processes
    wait_until(lambda: not any(map(is_alive, processes)))


async def test_a_sandbox_ends_with_its_parent():
    script = """if True:
        import asyncio
        from commonweight.environments.code.sandbox import SandboxConfig, sandboxed
        async def main():
            async with sandboxed("script", {"code": "import time; time.sleep(1000)"}, SandboxConfig()):
                print(flush=True)
                await asyncio.sleep(1000)
        asyncio.run(main())"""
    root = Path(__file__).parents[2]
    parent = await asyncio.create_subprocess_exec(sys.executable, "-c", script, stdout=-1, cwd=root)
    await parent.stdout.readline()
    processes = psutil.Process(parent.pid).children(recursive=True)
    parent.kill()
    await parent.wait()
    assert processes
    wait_until(lambda: not any(map(is_alive, processes)))


@pytest.mark.parametrize("script", [None, "echo 'bwrap: No permissions to create new namespace' >&2; exit 1"])
async def test_without_a_sandbox_nothing_runs_and_the_mend_is_named(script, tmp_path, monkeypatch):
    if script:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    cause = "No permissions" if script else "not installed"
    with pytest.raises(RewardError, match=f"{cause}.*apt install bubblewrap"):
        await tool().__aenter__()
    with pytest.raises(RewardError):
        await python(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert not (tmp_path / "ran").exists()

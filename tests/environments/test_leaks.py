"""Each kind of process that runs the user's code is replaced when it leaks."""

import asyncio
import sys

import psutil
import pytest

from commonweight.environments import lifecycle
from commonweight.environments.config import EnvironmentConfig
from commonweight.environments.grading import Grader
from commonweight.environments.rows import Problem, Row
from tests.agents.scripted import Script, call, chat_with, environment, play
from tests.commands import is_alive, wait_until

ROWS = [{"question": "Which?", "answer": "red"}]
MOST_CALLS = 40
LEAKY = """
import mmap, os, time
from commonweight import Environment

_kept = []

def leak(megabytes: int) -> int:
    _kept.append(b"x" * (megabytes << 20))
    return os.getpid()

def load_slowly() -> int:
    for _ in range(20):
        leak(10)
        time.sleep(0.05)
    return os.getpid()

def _read_mapped(completion, row):
    with open(completion, "rb") as file:
        _kept.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    _kept[-1][::4096]
    return os.getpid()

def _score(completion, row):
    return leak(int(completion))

class Leaky(Environment):
    def reward(self, answer):
        return leak(int(answer))

if __name__ == "__main__":
    from mcp.server.mcpserver import MCPServer

    server = MCPServer("leaky")
    server.tool()(leak)
    server.run()
"""


@pytest.fixture(autouse=True)
def leaky(tmp_path, monkeypatch):
    monkeypatch.setattr(lifecycle, "LEAK_ALLOWANCE_BYTES", 20 << 20)
    (tmp_path / "leaky.py").write_text(LEAKY)
    return tmp_path / "leaky.py"


async def leak_until_replaced(leak):
    """`leak` leaks a little, and gives the id of the process that did. Returns the first such process."""
    first = psutil.Process(int(await leak()))
    for _ in range(MOST_CALLS):
        if int(await leak()) != first.pid:
            return first
    pytest.fail("The process was never replaced.")


async def test_a_rewards_worker_is_replaced_for_a_leak_but_not_for_loading_a_model(leaky):
    async def leak(megabytes=20):
        return (await grader.grade(Problem([], None, Row({}, "here")), str(megabytes), "")).reward

    async with Grader(EnvironmentConfig(kind="exact", reward=f"{leaky}:_score", reward_workers=1)) as grader:
        assert not is_alive(await leak_until_replaced(leak))
        assert len({await leak(megabytes) for megabytes in (0, 0, 300, 0, 0)}) == 1


@pytest.mark.parametrize("settings", [{"tools": "leaky.py"}, {"mcp_server": [sys.executable, "leaky.py"]}])
async def test_a_process_with_tools_is_replaced_and_no_call_fails(tmp_path, settings):
    async def leak():
        _, sample = await play(source, call("leak", megabytes=20), "red")
        return sample.given[1].removeprefix("<|tool|>").partition("<")[0]

    async with environment(tmp_path, ROWS, kind="tools", tool_timeout_s=300, **settings) as source:
        first = await leak_until_replaced(leak)
        wait_until(lambda: not is_alive(first))


async def test_a_model_that_one_call_loads_while_others_go_on_is_no_leak(tmp_path):
    async with environment(tmp_path, ROWS, kind="tools", tools="leaky.py", tool_timeout_s=300) as source:
        [tools] = source.toolboxes
        loading, processes = asyncio.create_task(tools.call("load_slowly", {})), set()
        while not loading.done():
            processes.add(await tools.call("leak", {"megabytes": 0}))
        assert processes == {await loading, await tools.call("leak", {"megabytes": 0})} == {await loading}


async def test_a_mapped_file_is_no_leak(tmp_path, leaky):
    (tmp_path / "index").write_bytes(bytes(20 << 20))
    async with Grader(EnvironmentConfig(kind="exact", reward=f"{leaky}:_read_mapped", reward_workers=1)) as grader:
        problem = Problem([], None, Row({}, "here"))
        grades = [await grader.grade(problem, str(tmp_path / "index"), "") for _ in range(20)]
    assert len({grade.reward for grade in grades}) == 1


async def test_an_episode_under_way_ends_in_its_own_process_which_then_stops(tmp_path, monkeypatch):
    monkeypatch.setattr(lifecycle, "LOADING_S", 0)

    class Slow(Script):
        async def __call__(self, *arguments):
            begun.set()
            await go.wait()
            return await super().__call__(*arguments)

    async def leak():
        return (await play(source, "20"))[0].reward

    begun, go, others = asyncio.Event(), asyncio.Event(), set(psutil.Process().children())
    async with environment(tmp_path, ROWS, kind="leaky.py:Leaky", tool_timeout_s=300) as source:
        task = source.make_task(source.training_rows[0], None, chat_with())
        slow = asyncio.create_task(task.play(Slow(chat_with(), ["0"])))
        await begun.wait()
        first = await leak_until_replaced(leak)
        go.set()
        assert (await slow).reward == first.pid and not is_alive(first)
    assert set(psutil.Process().children()) <= others


async def test_code_that_cannot_be_loaded_again_goes_on_in_its_process(tmp_path, leaky, caplog):
    async with environment(tmp_path, ROWS, kind="leaky.py:Leaky", tool_timeout_s=300) as source:
        leaky.write_text("raise OSError('The port is taken.')")
        processes = {(await play(source, "20"))[0].reward for _ in range(15)}
    assert len(processes) == 1 and "The port is taken." in caplog.text

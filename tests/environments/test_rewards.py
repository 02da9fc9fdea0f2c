import asyncio
from pathlib import Path

import psutil
import pytest

from commonweight.environments.rewards import FunctionReward, MathReward
from commonweight.environments.rows import Problem, Row, read_problem
from commonweight.errors import RewardError, UsageError


def problem(**fields: object) -> Problem:
    return read_problem(Row({"question": "Why?", **fields}, "train.jsonl, line 3"))


def spec(folder: Path, source: str) -> str:
    (folder / "rewards.py").write_text(source)
    return f"{folder / 'rewards.py'}:score"


async def test_a_tower_of_powers_scores_zero_and_harms_no_other_answer():
    others = set(psutil.Process().children())
    async with MathReward(time_limit_s=2) as reward:
        answers = ["So 5.", r"\boxed{9^{9^{9^{9}}}}", "10/2", "6"]
        assert await asyncio.gather(*(reward.score(answer, problem(answer=5)) for answer in answers)) == [1, 0, 1, 0]
        assert len(set(psutil.Process().children()) - others) == 1
        for unusable in (problem(), problem(answer="see the appendix")):
            with pytest.raises(RewardError, match=r"train\.jsonl, line 3"):
                await reward.score("5", unusable)
    assert set(psutil.Process().children()) <= others


@pytest.mark.parametrize("keyword", ["def", "async def"])
async def test_a_function_sees_the_row_and_its_sibling_modules(tmp_path, keyword):
    (tmp_path / "helper.py").write_text("BONUS = 0.5")
    source = f"from helper import BONUS\n{keyword} score(completion, row): return (completion == str(row['n'])) + BONUS"
    async with FunctionReward(spec(tmp_path, source)) as reward:
        assert await reward.score(str(10**30), problem(n=10**30)) == 1.5


async def test_waiting_in_the_queue_does_not_count_against_the_limit(tmp_path):
    source = "import time\ndef score(completion, row): time.sleep(0.05); return int(completion)"
    async with FunctionReward(spec(tmp_path, source), time_limit_s=1) as reward:
        assert await asyncio.gather(*(reward.score(str(n), problem()) for n in range(25))) == list(range(25))


async def test_a_broken_function_is_an_error_and_the_next_call_works(tmp_path):
    failures = {
        "1 / 0": r"raised ZeroDivisionError \(division by zero\) at line 2",
        "sys.exit(0)": "raised SystemExit",
        "os._exit(0)": "process exited",
        "float('nan')": "returned nan",
        "float('inf')": "returned inf",
        "'1'": "returned '1'",
        "print(1)": "returned None",
        "time.sleep(600)": "took over 1 s",
    }
    source = "import os, sys, time\ndef score(completion, row): return eval(completion)"
    async with FunctionReward(spec(tmp_path, source), time_limit_s=1) as reward:
        for completion, message in failures.items():
            with pytest.raises(RewardError, match=f"train.jsonl, line 3: .*{message}"):
                await reward.score(completion, problem())
            assert await reward.score("True", problem()) == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def score(:", "SyntaxError"),
        ("import absent_module", "ModuleNotFoundError.* at line 1"),
        ("import os; os._exit(3)", "crashed as it loaded"),
        ("score = 1", "has no function 'score'"),
        ("def score(completion): ...", "must take two arguments"),
    ],
)
async def test_a_bad_file_fails_at_start_up(tmp_path, source, message):
    with pytest.raises(UsageError, match=message):
        await FunctionReward(spec(tmp_path, source)).__aenter__()


async def test_a_bad_spec_fails_at_start_up(tmp_path):
    with pytest.raises(UsageError, match="must name a file and a function"):
        FunctionReward("rewards.py")
    with pytest.raises(UsageError, match="no reward file"):
        await FunctionReward(f"{tmp_path}/absent.py:score").__aenter__()

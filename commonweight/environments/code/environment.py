"""The `code` kind: one turn, whose program runs against hidden tests."""

import os
from contextlib import AsyncExitStack, ExitStack
from typing import BinaryIO

from msgspec.structs import replace

from commonweight.environments.code.exercises import Exercise, read_exercise
from commonweight.environments.code.inside.channel import FAILED, PASSED
from commonweight.environments.code.sandbox import Outcome, a_core, require_sandbox, sandboxed
from commonweight.environments.config import BudgetConfig, EnvironmentConfig
from commonweight.environments.data import read_problem
from commonweight.environments.grading import Attempt, Reward
from commonweight.environments.rows import Problem, Row
from commonweight.environments.single_turn import SingleTurnSource
from commonweight.errors import RewardError
from commonweight.runtime.tasks import in_background


class CodeSource(SingleTurnSource):
    def __init__(self, config: EnvironmentConfig, budget: BudgetConfig, max_tokens: int) -> None:
        super().__init__(config, budget, max_tokens, CodeReward(config))

    def problem(self, row: Row) -> Problem:
        """Add to a prompt of one message what the tests need of a program. A conversation is left as written."""
        config = self.config
        if not config.prompt_column and row.column("text") is not None:  # MBPP's name for it
            config = replace(config, prompt_column="text")
        problem = read_problem(row, config)
        *earlier, last = problem.messages
        if any(message["role"] != "system" for message in earlier):
            return problem
        exercise = read_exercise(row, self.config.prompt_column)
        task = f"```python\n{last['content'].strip()}\n```" if exercise.stub else last["content"]
        return replace(problem, messages=[*earlier, {**last, "content": f"{task}\n{exercise.hint}"}])


class CodeReward(Reward):
    """1 if the answer's program passes every test of its row, and else 0."""

    def __init__(self, config: EnvironmentConfig) -> None:
        self._limits = config.sandbox
        self._prompt_column = config.prompt_column

    async def _start(self, stack: AsyncExitStack) -> None:
        await require_sandbox(self._limits)

    def check(self, problem: Problem) -> None:
        read_exercise(problem.row, self._prompt_column)

    async def score(self, attempt: Attempt) -> float:
        row = attempt.problem.row
        async with a_core():
            verdict = await self._test(attempt.answer, read_exercise(row, self._prompt_column))
        if verdict.exceeded != "time" and verdict.status not in (PASSED, FAILED):
            cause = verdict.output.strip().rpartition("\n")[2][:300] or f"exit status {verdict.status}"
            raise RewardError(
                f"{row.place}: The tests themselves broke ({cause}); mend them, using only Python's standard library."
            )
        return float(verdict.status == PASSED)

    async def _test(self, answer: str, exercise: Exercise) -> Outcome:
        tests = {"helpers": exercise.helpers, "names": exercise.names, "tests": exercise.tests}
        solution = {"readings": exercise.readings(answer)}
        with ExitStack() as files:
            (calls_out, calls_in), (replies_out, replies_in) = _pipe(files), _pipe(files)
            async with (
                sandboxed("tester", tests, self._limits, [replies_out, calls_in]) as tester,
                sandboxed("program", solution, self._limits, [calls_out, replies_in]) as program,
                in_background(program.outcome(partner=tester)),
            ):
                return await tester.outcome(partner=program)


def _pipe(files: ExitStack) -> tuple[BinaryIO, BinaryIO]:
    reading, writing = os.pipe()
    return files.enter_context(os.fdopen(reading, "rb")), files.enter_context(os.fdopen(writing, "wb"))

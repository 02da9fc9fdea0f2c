"""The `code` kind: one turn, whose program runs against hidden tests."""

from msgspec.structs import replace

from commonweight.environments.budget_config import BudgetConfig
from commonweight.environments.code.exercises import read_exercise
from commonweight.environments.code.reward import CodeReward
from commonweight.environments.config import EnvironmentConfig
from commonweight.environments.data import read_problem
from commonweight.environments.questions import Questions
from commonweight.environments.rows import Problem, Row


class Code(Questions):
    def __init__(self, config: EnvironmentConfig, budget: BudgetConfig, max_tokens: int) -> None:
        super().__init__(config, budget, max_tokens, CodeReward(config))

    def problem(self, row: Row) -> Problem:
        """A prompt that is one message gains what the tests need of a program. A conversation is left as written."""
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

"""The one-turn environment: a question, a thought within a budget, and an answer that is graded."""

from dataclasses import dataclass
from typing import Self

from commonweight.environments import budgets
from commonweight.environments.budget_config import BudgetConfig
from commonweight.environments.chat import Chat
from commonweight.environments.config import EnvironmentConfig
from commonweight.environments.interface import Sampler, Score
from commonweight.environments.rewards import FunctionReward, MathReward
from commonweight.environments.rows import ANSWER_COLUMNS, Problem, Row, Rows, read_problem
from commonweight.errors import UsageError


class Questions:
    """Reads and checks every row at once, so that bad data stops a run before it has begun."""

    def __init__(self, config: EnvironmentConfig, budget: BudgetConfig, max_tokens: int) -> None:
        self.config = config
        self.budget = budget
        self.max_tokens = max_tokens
        self.reward = FunctionReward(config.reward) if config.reward else MathReward()
        self.training_rows = Rows(config.data)
        self.held_out_rows = Rows(config.eval_data)[: config.eval_rows] if config.eval_data else []
        for rows in (self.training_rows, self.held_out_rows):
            for row in rows:
                if self.problem(row).answer is None and not config.reward:
                    raise UsageError(
                        f"{row.place} has no answer under {' or '.join(map(repr, ANSWER_COLUMNS))}; "
                        "fill it in, or set answer_column."
                    )

    async def __aenter__(self) -> Self:
        await self.reward.__aenter__()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.reward.__aexit__(*exception)

    def pose(self, row: Row, budget: int | None, chat: Chat) -> "Question":
        problem = self.problem(row)
        instruction, prefill = budgets.wording(self.budget, budget)
        messages = [dict(message) for message in problem.messages]
        if self.config.system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.config.system})
        if instruction:
            last = next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])
            last["content"] += " " + instruction
        text = chat.render(messages) + prefill
        # Only what follows the last message counts: a question may itself mention the tag.
        ending = text.rpartition(messages[-1]["content"].strip() or "\0")[2]
        opened = self.budget.think_start in ending.rpartition(self.budget.think_end)[2]
        return Question(self, chat, problem, budget, chat.encode(text), opened)

    async def accuracy(self, reply: budgets.Reply, problem: Problem) -> float:
        if self.config.reward:
            return await self.reward.score(reply.text, problem)
        return await self.reward.score(reply.answer, problem) if reply.answer else 0.0

    def problem(self, row: Row) -> Problem:
        return read_problem(row, self.config.prompt_column, self.config.answer_column)


@dataclass(frozen=True)
class Question:
    environment: Questions
    chat: Chat
    problem: Problem
    budget: int | None
    prompt: list[int]
    thought_opened: bool

    @property
    def place(self) -> str:
        return self.problem.row.place

    async def play(self, sample: Sampler) -> Score:
        config = self.environment.budget
        tokens = await sample(self.prompt, self.environment.max_tokens, self.chat.stop)
        cut_off = tokens[-1] not in self.chat.stop
        reply = budgets.read_reply(config, tokens if cut_off else tokens[:-1], self.chat.decode, self.thought_opened)
        accuracy = await self.environment.accuracy(reply, self.problem)
        return Score(accuracy - budgets.cost(config, self.budget, reply), accuracy, reply.thinking_tokens, cut_off)

"""Which task comes when. A draw's number decides its task, so a resumed run finds its place in the data again."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from commonweight.environments.chat import Chat
from commonweight.environments.interface import Task, TaskSource


class Curriculum:
    """Environments take turns; each goes through its rows once, in a new order, before it repeats any."""

    def __init__(self, environments: Sequence[TaskSource], chat: Chat, seed: int) -> None:
        self._environments = environments
        self._chat = chat
        self._seed = seed

    def task(self, draw: int) -> Task:
        turn, index = divmod(draw, len(self._environments))
        environment = self._environments[index]
        rows = environment.training_rows
        epoch, position = divmod(turn, len(rows))
        row = rows[int(shuffled(len(rows), self._seed, index, epoch)[position])]
        budget = environment.budget.draw(np.random.default_rng([self._seed, draw]).random())
        return environment.pose(row, budget, self._chat)

    def held_out(self) -> Iterator[Task]:
        """Each held-out row, once with each budget."""
        for environment in self._environments:
            for row in environment.held_out_rows:
                for budget in environment.budget.budgets:
                    yield environment.pose(row, budget, self._chat)

    def held_out_count(self) -> int:
        return sum(len(each.held_out_rows) * len(each.budget.budgets) for each in self._environments)


@lru_cache(maxsize=64)
def shuffled(count: int, *seed: int) -> NDArray[np.int64]:
    return np.random.default_rng(seed).permutation(count)

import asyncio
from contextlib import closing

import pytest

from commonweight.coordinator.batcher import Batcher
from commonweight.coordinator.collecting import Collecting
from commonweight.environments.config import SamplingConfig
from commonweight.errors import RewardError
from commonweight.ledger.records import Failure, Group, ScoredEpisode
from commonweight.ledger.writer import Ledger
from commonweight.runtime.tasks import Change, in_background
from commonweight.trainer.config import TrainConfig
from commonweight.verification.standing import Standings


class Tasks:
    """Stands for the data and the swarm. `rewards` gives a draw's rewards, or None if they can't be computed."""

    def __init__(self, rewards):
        self._rewards = rewards

    def task(self, draw):
        return type("Task", (), {"place": "here", "budget": None, "rewards": self._rewards(draw)})

    async def play(self, task, job, members):
        if task.rewards is None:
            raise RewardError("It broke.")
        for _ in range(50):  # a failure is far quicker than a rollout
            await asyncio.sleep(0)
        return [], [ScoredEpisode([], reward, reward, 0, False) for reward in task.rewards]


async def collect(ledger, rewards, groups):
    tasks, batcher = Tasks(rewards), Batcher(TrainConfig(groups_per_step=groups, max_lag=0), 0, 10)
    collecting = Collecting(tasks, SamplingConfig(), tasks, batcher, Standings({}), ledger, Change())
    async with in_background(collecting.run()):
        while batcher.queued < groups:
            await asyncio.sleep(0)


@pytest.fixture
def ledger(tmp_path):
    with closing(Ledger(tmp_path)) as ledger:
        yield ledger


async def test_flat_and_failed_tasks_are_replaced_and_a_resume_does_not_draw_them_again(ledger):
    await collect(ledger, lambda draw: [None, [0.35, 0.35], [0, 1]][draw % 3], groups=100)
    queued = {group.task for group in ledger.records(Group) if group.fate == "queued"}
    assert queued == {f"train/{draw}" for draw in range(2, 300, 3)}
    assert len(list(ledger.records(Failure))) == 100
    await collect(ledger, lambda draw: [0, 1], groups=100)
    assert {group.task for group in ledger.records(Group) if group.fate == "queued"} == queued


async def test_a_reward_that_always_fails_ends_the_run_with_its_error(ledger):
    with pytest.raises(RewardError, match=r"20 tasks in a row failed.*It broke"):
        await collect(ledger, lambda draw: None, groups=4)

"""Scores one policy on the held-out rows. Its turns are leased and replayed like any others."""

import logging
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from commonweight.coordinator.config import RunConfig
from commonweight.coordinator.episodes import Player
from commonweight.coordinator.scheduler import Job
from commonweight.environments.budget_config import BudgetConfig
from commonweight.environments.budgets import miss
from commonweight.environments.curriculum import Curriculum
from commonweight.errors import RewardError, UsageError
from commonweight.ledger.records import Estimate, Evaluation, Failure, Group, Scores
from commonweight.ledger.writer import Ledger
from commonweight.runtime.tasks import run_together
from commonweight.runtime.terminal import Progress
from commonweight.weights.store import Policy

_TASKS_IN_PLAY = 256

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluating:
    config: RunConfig
    curriculum: Curriculum
    player: Player
    ledger: Ledger

    def is_due(self, policy: Policy) -> bool:
        done = {evaluation.step for evaluation in self.ledger.evaluations()}
        return self.curriculum.held_out_count() > 0 and policy.message.step not in done

    async def evaluate(self, policy: Policy) -> None:
        step, groups = policy.message.step, list[Group]()
        tasks = enumerate(self.curriculum.held_out())
        progress = Progress(f"Evaluating step {step}", self.curriculum.held_out_count())

        async def play_remaining() -> None:
            for number, task in tasks:
                name = f"eval/{step}/{number}"
                job = Job(name, self.config.sampling.temperature, self.ledger.attempts(name), policy=policy.id)
                try:
                    _, scored = await self.player.play(task, job, members=1)
                except (RewardError, UsageError) as error:
                    log.warning("Skipping a held-out task. %s", error)
                    self.ledger.add_group(Failure(name, str(error)))
                else:
                    groups.append(Group(name, task.place, task.budget, scored, "evaluated"))
                    self.ledger.add_group(groups[-1])
                progress.advance()

        await run_together(*(play_remaining() for _ in range(_TASKS_IN_PLAY)))
        if not groups:
            log.warning("No held-out task could be scored at step %d.", step)
            return
        budget = self.config.budget
        by_budget = [[group for group in groups if group.budget == each] for each in budget.budgets if each is not None]
        overall = summarise(groups, budget, None)
        self.ledger.add(
            Evaluation(
                step, policy.id, overall, [summarise(some, budget, some[0].budget) for some in by_budget if some]
            )
        )
        log.info(
            "Held out at step %d: reward %.3f, accuracy %.3f, over %d samples",
            *(step, overall.reward.mean, overall.accuracy.mean, overall.samples),
        )


def summarise(groups: Sequence[Group], config: BudgetConfig, budget: int | None) -> Scores:
    def estimate(measure: Callable[[Group], float]) -> Estimate:
        # One row under several budgets is not several independent samples, so errors are taken over rows.
        by_row = defaultdict(list)
        for group in groups:
            by_row[group.place].append(measure(group))
        means = [statistics.fmean(values) for values in by_row.values()]
        return Estimate(statistics.fmean(means), statistics.stdev(means) / len(means) ** 0.5 if means[1:] else None)

    return Scores(
        budget=budget,
        samples=len(groups),
        reward=estimate(lambda group: group.episodes[0].reward),
        accuracy=estimate(lambda group: group.episodes[0].accuracy),
        thinking_tokens=estimate(lambda group: group.episodes[0].thinking_tokens),
        budget_error=None
        if config.mode == "off"
        else estimate(lambda group: miss(config, group.budget or 0, group.episodes[0].thinking_tokens)),
    )

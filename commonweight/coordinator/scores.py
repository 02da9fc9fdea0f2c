"""Means and standard errors over held-out tasks, for a run's evaluations and for `eval` alike."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from commonweight.environments.budgets import miss
from commonweight.environments.curriculum import Deck
from commonweight.ledger.records import Estimate, ScoredEpisode, Scores


@dataclass(frozen=True)
class Played:
    """The episodes of one held-out row under one budget."""

    deck: Deck
    row: int
    budget: int | None
    episodes: list[ScoredEpisode]


def by_budget(played: Sequence[Played]) -> list[tuple[int | None, list[Played]]]:
    budgets = sorted({each.budget for each in played if each.budget is not None})
    return [(budget, [each for each in played if each.budget == budget]) for budget in budgets]


def summarise(played: Sequence[Played], budget: int | None) -> Scores:
    def mean_miss(task: Played) -> float:
        config = task.deck.environment.budget
        return statistics.fmean(miss(config, task.budget or 0, each.thinking_tokens) for each in task.episodes)

    budgeted = [task for task in played if task.budget is not None]
    return Scores(
        budget=budget,
        samples=sum(len(task.episodes) for task in played),
        reward=mean_of(played, lambda episode: episode.reward),
        accuracy=mean_of(played, lambda episode: episode.accuracy),
        thinking_tokens=mean_of(played, lambda episode: episode.thinking_tokens),
        budget_error=_estimate(budgeted, mean_miss) if budgeted else None,
    )


def mean_of(played: Sequence[Played], measure: Callable[[ScoredEpisode], float]) -> Estimate:
    return _estimate(played, lambda task: statistics.fmean(map(measure, task.episodes)))


def pass_at(k: int, played: Sequence[Played]) -> Estimate:
    """The chance that k of a task's episodes, picked at random, include one with full marks."""

    def chance(task: Played) -> float:
        wrong = sum(episode.accuracy < 1 for episode in task.episodes)
        return 1 - math.comb(wrong, k) / math.comb(len(task.episodes), k)

    return _estimate(played, chance)


def _estimate(played: Sequence[Played], measure: Callable[[Played], float]) -> Estimate:
    # A row's episodes, under whatever budgets, are not independent samples, so errors are taken over rows.
    by_row = defaultdict(list)
    for task in played:
        by_row[task.deck, task.row].append(measure(task))
    means = [statistics.fmean(values) for values in by_row.values()]
    return Estimate(statistics.fmean(means), statistics.stdev(means) / len(means) ** 0.5 if means[1:] else None)

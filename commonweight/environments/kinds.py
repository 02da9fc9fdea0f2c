"""Finds the environment that a `kind` names."""

from commonweight.environments.budget_config import BudgetConfig
from commonweight.environments.config import EnvironmentConfig
from commonweight.environments.interface import TaskSource
from commonweight.environments.questions import Questions


def open_environment(config: EnvironmentConfig, budget: BudgetConfig, max_tokens: int) -> TaskSource:
    return Questions(config, budget, max_tokens)

"""The problem that a row poses."""

from commonweight.environments import rows
from commonweight.environments.rows import Problem, Row
from commonweight.environments.source_config import SourceConfig


def read_problem(row: Row, config: SourceConfig) -> Problem:
    return rows.read_problem(row, config.prompt_column, config.answer_column)

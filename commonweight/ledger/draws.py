"""Stores a run's place in its data, and each problem's pass rate. Neither is in the log, or ever shared.

They live on disk so that a resume need not read the log, and so that memory does not grow with the data.
"""

import sqlite3
from collections.abc import Callable
from contextlib import AbstractContextManager

SCHEMA = """
CREATE TABLE draws (
    source TEXT NOT NULL, number INTEGER NOT NULL, task TEXT NOT NULL, PRIMARY KEY (source, number)
) WITHOUT ROWID;
CREATE TABLE pass_rates (problem BLOB PRIMARY KEY, passes REAL NOT NULL, tries REAL NOT NULL) WITHOUT ROWID;
"""


class Draws:
    """Records which task each numbered draw from a source became, and how often each problem was solved."""

    def __init__(self, connection: sqlite3.Connection, transaction: Callable[[], AbstractContextManager[None]]) -> None:
        self._transaction = transaction
        self._db = connection

    def add(self, source: str, number: int, task: str) -> None:
        with self._transaction():
            self._db.execute("INSERT INTO draws VALUES (?, ?, ?)", (source, number, task))

    def has_any(self) -> bool:
        return self._db.execute("SELECT 1 FROM draws LIMIT 1").fetchone() is not None

    def next_number(self, source: str) -> int:
        query = "SELECT coalesce(max(number) + 1, 0) FROM draws WHERE source = ?"
        return int(self._db.execute(query, (source,)).fetchone()[0])

    def unsettled(self, source: str) -> list[int]:
        """Return the numbers of the draws that a stop cut short, or whose step a resume has undone."""
        query = "SELECT number FROM draws WHERE source = ? AND task NOT IN (SELECT task FROM settled_tasks)"
        return [number for (number,) in self._db.execute(query + " ORDER BY number", (source,))]

    def results(self, problem: bytes) -> tuple[float, float]:
        """Return the problem's passes and tries."""
        query = "SELECT passes, tries FROM pass_rates WHERE problem = ?"
        return self._db.execute(query, (problem,)).fetchone() or (0.0, 0.0)

    def set_results(self, problem: bytes, passes: float, tries: float) -> None:
        with self._transaction():
            self._db.execute("INSERT OR REPLACE INTO pass_rates VALUES (?, ?, ?)", (problem, passes, tries))

"""A node's own record: each lease that it took, and the coordinator's signed verdict on it."""

import sqlite3
from pathlib import Path

from commonweight.ledger.database import open_for_writing
from commonweight.protocol.envelope import Signed
from commonweight.protocol.ids import Cid, PeerId
from commonweight.protocol.limits import MAX_UNSETTLED_LEASES
from commonweight.protocol.messages import Outcome, Verdict

RECEIPTS_NAME = "receipts.sqlite"

_SCHEMA = """
CREATE TABLE leases (
    id TEXT PRIMARY KEY, run TEXT NOT NULL, result BLOB, verdict BLOB, outcome TEXT, credit INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE activity (node TEXT, run TEXT, state TEXT NOT NULL, waiting_for TEXT NOT NULL);
CREATE INDEX leases_by_outcome ON leases (run, outcome, credit);
INSERT INTO activity VALUES (NULL, NULL, 'starting', 'the node to start');
"""


class Receipts:
    def __init__(self, home: Path, node: PeerId, run: Cid) -> None:
        self._db = open_for_writing(home / RECEIPTS_NAME, _SCHEMA)
        self._run = run
        self._write("UPDATE activity SET node = ?, run = ?", node, run)

    def close(self) -> None:
        self._db.close()

    def add_lease(self, lease: Cid) -> None:
        self._write("INSERT OR IGNORE INTO leases (id, run) VALUES (?, ?)", lease, self._run)

    def add_result(self, lease: Cid, result: bytes) -> None:
        self._write("UPDATE leases SET result = ? WHERE id = ?", result, lease)

    def add_verdict(self, verdict: Signed[Verdict]) -> None:
        message = verdict.message
        query = "UPDATE leases SET verdict = ?, outcome = ?, credit = ? WHERE id = ? AND outcome IS NULL"
        self._write(query, verdict.raw, message.outcome.value, message.credit, message.lease)

    def unsettled(self) -> list[Cid]:
        query = "SELECT id FROM leases WHERE run = ? AND outcome IS NULL ORDER BY rowid DESC LIMIT ?"
        return [lease for (lease,) in self._db.execute(query, (self._run, MAX_UNSETTLED_LEASES))]

    def result_for(self, lease: Cid) -> bytes | None:
        result: bytes | None = self._db.execute("SELECT result FROM leases WHERE id = ?", (lease,)).fetchone()[0]
        return result

    def totals(self) -> tuple[dict[str, int], int]:
        return totals(self._db, self._run)

    def set_activity(self, state: str, waiting_for: str) -> None:
        self._write("UPDATE activity SET state = ?, waiting_for = ?", state, waiting_for)

    def _write(self, query: str, *values: object) -> None:
        with self._db:
            self._db.execute(query, values)


def totals(connection: sqlite3.Connection, run: Cid) -> tuple[dict[str, int], int]:
    """A count for each outcome, and the credit."""
    outcomes, credit = {outcome.value: 0 for outcome in Outcome}, 0
    query = "SELECT outcome, count(*), total(credit) FROM leases WHERE run = ? AND outcome NOT NULL GROUP BY outcome"
    for outcome, count, earned in connection.execute(query, (run,)):
        outcomes[outcome] = count
        credit += int(earned)
    return outcomes, credit

"""The `search` tool: BM25 over the user's passages, by SQLite's FTS5."""

import asyncio
import re
import sqlite3
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from commonweight.environments.agents.toolbox import Tool, ToolError
from commonweight.errors import UsageError

NOTHING_FOUND = "Nothing was found."

_MAX_WORDS = 64
_WORD = re.compile(r"[^\s!-/:-@\[-`{-~\x00-\x1f]+")  # the index has its own idea of the rest
_UNSPACED = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")  # Thai, Japanese and Chinese
_SEARCH = Tool(
    "search",
    "Find passages by keywords.",
    {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]},
)


class Passages:
    """A `Toolbox`. Its index is a temporary file, which SQLite removes however we end."""

    def __init__(self, passages: Iterable[str], results: int, timeout_s: float) -> None:
        self.tools = [_SEARCH]
        self._results = results
        self._timeout_s = timeout_s
        self._thread = ThreadPoolExecutor(1)
        self._db = sqlite3.connect("", check_same_thread=False)
        try:
            self._db.executescript("""
                CREATE TABLE passages (text TEXT NOT NULL UNIQUE);
                CREATE VIRTUAL TABLE words USING fts5(text, content='', tokenize='porter unicode61');
            """)
        except sqlite3.OperationalError as error:
            raise UsageError(f"`search` needs a Python whose SQLite has FTS5 ({error}).") from None
        self._db.create_function("spaced", 1, spaced)
        with self._db:
            self._db.executemany("INSERT OR IGNORE INTO passages VALUES (?)", ((text,) for text in passages))
            self._db.execute("INSERT INTO words (rowid, text) SELECT rowid, spaced(text) FROM passages")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._db.interrupt()

    async def call(self, name: str, arguments: dict[str, Any]) -> str:
        return await asyncio.wrap_future(self._thread.submit(self.search, arguments["query"]))

    def search(self, query: str) -> str:
        """The query is only ever words, never FTS5's syntax, and is not repeated in the result."""
        words = list(dict.fromkeys(_WORD.findall(spaced(query))))[:_MAX_WORDS]
        deadline = time.monotonic() + self._timeout_s
        self._db.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
        try:
            found = self._db.execute(
                "SELECT text FROM (SELECT rowid AS id, rank FROM words WHERE words MATCH ? ORDER BY rank LIMIT ?) "
                "JOIN passages ON passages.rowid = id ORDER BY rank, id",
                (" OR ".join(f'"{word}"' for word in words) or '""', self._results),
            ).fetchall()
        except sqlite3.OperationalError as error:
            raise ToolError(f"The search was {error}; try fewer and rarer words.") from None
        return "\n\n".join(text for (text,) in found) or NOTHING_FOUND


def spaced(text: str) -> str:
    """In scripts that don't part their words, each character counts as one."""
    return _UNSPACED.sub(r" \g<0> ", text)

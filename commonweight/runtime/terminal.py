"""Logging and progress. Text from peers and models can't steer the terminal through here."""

import logging
import os
import sys
import time

LABEL_VARIABLE = "COMMONWEIGHT_CHILD"  # set for a command that another one started, to tell their lines apart
_PROGRESS_INTERVAL_S = 10.0

log = logging.getLogger(__name__)


def printable(text: str) -> str:
    """Return `text` on one line, with control characters spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def human_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} bytes"


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        label = os.environ.get(LABEL_VARIABLE)
        prefix = (f"[{label}] " if label else "") + ("warning: " if record.levelno >= logging.WARNING else "")
        return f"{self.formatTime(record, '%H:%M:%S')} {prefix}{printable(record.message)}"


def set_up_process() -> None:
    """Send our log to stderr, and keep libraries quiet and off the network. Call it before importing them."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("commonweight")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # Several of our processes may share the cores, and a spinning thread would starve the others.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # oneDNN and PyTorch would each keep a kernel for each of the last 1,024 shapes, hundreds of megabytes in all.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
    if sys.platform == "linux":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # large tensors in huge pages, which spares page faults


def expect_free_cores() -> None:
    """Let OpenMP's threads spin between operations. That suits a lone engine, whose operations are short."""
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")


class Progress:
    """Logs how far a job has come, if it takes long enough for anyone to wonder."""

    def __init__(self, job: str, total: float) -> None:
        self._job = job
        self._total = total
        self._done = 0.0
        self._logged_at = time.monotonic()

    def advance(self, amount: float = 1) -> None:
        self._done += amount
        if self._done < self._total and time.monotonic() - self._logged_at >= _PROGRESS_INTERVAL_S:
            self._logged_at = time.monotonic()
            log.info("%s: %.0f%%", self._job, 100 * self._done / self._total)

"""A real run of a toy model, with a real node: killed at random, and watched for growth."""

import json
import random
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from commonweight.ledger.reader import read_ledger
from commonweight.protocol.messages import Manifest
from tests.commands import commonweight, wait_until
from tests.life import CHILDREN, Life

_ROLES = ["coordinator", "node", *CHILDREN]
_READINGS = 5


def kill_at_random(folder: Path, kills: int, seed: int) -> dict[str, object]:
    """Every step saves a checkpoint and publishes a policy, so many kills land in the middle of one."""
    rng = random.Random(seed)
    victims = [_ROLES[number % len(_ROLES)] for number in range(kills)]
    rng.shuffle(victims)
    with Life(folder, "train.checkpoint_every=1") as life:
        life.start("coordinator"), life.start("node")
        for role in victims:
            if rng.random() < 0.7:  # otherwise the last kill is still being recovered from
                life.wait_for_steps(2)
            time.sleep(rng.uniform(0, 2))
            life.kill(role)
            if role in life.daemons:
                life.start(role)
        life.wait_for_steps(2)
        life.daemons["coordinator"].terminate()
        life.daemons["coordinator"].wait()
        last = life.policy().step + 5
        ended = life.start("coordinator", *life.command(f"steps={last}")).wait() == life.daemons["node"].wait() == 0
        kept, logged = life.receipts()
        audit = json.loads(commonweight("audit", life.run, "--replay", 5, "--json").stdout)
    return {
        "kills": kills,
        "ended": ended and audit["step"] == last,
        "audit_ok": audit["ok"],
        "receipts": len(kept),
        "receipts_lost": sum(kept.get(lease) != logged.get(lease) or not kept[lease] for lease in {*kept, *logged}),
    }


@dataclass(frozen=True)
class Usage:
    memory: float
    files: float
    threads: float


def watch_growth(folder: Path, early: int, late: int) -> tuple[dict[str, tuple[Usage, Usage]], dict[str, int]]:
    """Each process's usage at the two steps, and how the bytes on disk that are no patch or ledger have changed."""
    with Life(folder, hidden_size=128, intermediate_size=512) as life:
        life.start("coordinator"), life.start("node")
        (usage_before, disk_before), (usage_after, disk_after) = _read(life, early), _read(life, late)
    usage = {name: (usage_before[name], usage_after[name]) for name in usage_before}
    return usage, {name: disk_after[name] - disk_before[name] for name in disk_before}


def _read(life: Life, step: int) -> tuple[dict[str, Usage], dict[str, int]]:
    """Over a few steps, as files and sockets come and go within each."""
    readings: dict[str, list[tuple[int, int, int]]] = {}
    disks: dict[str, list[int]] = {"run": [], "node": []}
    for each in range(step, step + _READINGS):
        wait_until(lambda at=each: (policy := life.policy()) and policy.step >= at, timeout_s=3600)
        for role, daemon in life.daemons.items():
            for process in (psutil.Process(daemon.pid), *daemon.descendants()):
                reading = process.memory_info().rss, process.num_fds(), process.num_threads()
                readings.setdefault(f"{role}: {_name(process)} ({process.pid})", []).append(reading)
        disks["run"].append(_other_bytes(life.run, _lasting(life.run)))
        disks["node"].append(_other_bytes(life.home, set()))
    usage = {name: Usage(*map(statistics.median, zip(*rows, strict=True))) for name, rows in readings.items()}
    return usage, {name: min(sizes) for name, sizes in disks.items()}


def _name(process: psutil.Process) -> str:
    classes = [
        word.rpartition(":")[2] for word in process.cmdline() if word.startswith("commonweight.") and ":" in word
    ]
    return classes[0] if classes else "p2pd" if "p2pd" in process.name() else "itself"


def _lasting(run: Path) -> set[str]:
    with read_ledger(run) as ledger:
        policies = list(ledger.messages(Manifest))
    patches = [file for policy in policies for patch in policy.message.patches for file in patch.files]
    return {policy.id for policy in policies} | {cid for file in patches for cid in (file.id, file.blocks)}


def _other_bytes(folder: Path, lasting: set[str]) -> int:
    while True:
        try:
            files = [path for path in folder.rglob("*") if path.name not in lasting and ".sqlite" not in path.name]
            return sum(path.stat().st_size for path in files if path.is_file())
        except FileNotFoundError:
            continue

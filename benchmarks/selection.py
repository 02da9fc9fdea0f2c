"""Simulates the selection test: how soon it finds a key that picks its rewards, and whether it finds an honest one.

Rewards are right or wrong, and each task has its own pass rate. Two keys share each group, and flat groups count.
"""

import random
from collections.abc import Callable
from statistics import median
from typing import Any

from commonweight.verification.standing import Standings

_HALF_GROUP = 4
_HONEST_KEYS, _HONEST_GROUPS = 10_000, 300
_TRIALS, _MATES, _MOST_GROUPS = 101, 20, 20_000

# From a function that draws a reward, to those that a key sends for its half of a group.
Strategy = Callable[[Callable[[], float]], list[float]]


def honest(draw: Callable[[], float]) -> list[float]:
    return [draw() for _ in range(_HALF_GROUP)]


STRATEGIES: dict[str, Strategy] = {
    "better of two": lambda draw: list(map(max, honest(draw), honest(draw))),
    "worse of two": lambda draw: list(map(min, honest(draw), honest(draw))),
    "better of two leases": lambda draw: max(honest(draw), honest(draw), key=sum),
    "better of two in one turn of four": lambda draw: [max(draw(), draw()), *honest(draw)[1:]],
}


def groups_until_found(strategy: Strategy, rng: random.Random, pass_rate: Callable[[], float]) -> tuple[float, int]:
    """Return the key's shared groups until it is found, and how many of its honest mates were found meanwhile."""
    standings, mates, framed = Standings({}), [f"mate {number}" for number in range(_MATES)], set()
    for groups in range(1, _MOST_GROUPS + 1):
        rng.shuffle(mates)
        keys = [*mates, "selector"][1:]  # every key but one has a group in each round
        for pair in zip(keys[::2], keys[1::2], strict=True):
            found = _share(
                standings, {key: strategy if key == "selector" else honest for key in pair}, rng, pass_rate()
            )
            if "selector" in found:
                return groups, len(framed)
            framed |= found
    return float("inf"), len(framed)


def honest_keys_found(rng: random.Random, keys: int, groups: int) -> tuple[int, float]:
    """Return how many of `keys` honest keys are found within `groups` shared groups each, and the highest score."""
    standings, names, found, highest = Standings({}), list(map(str, range(keys))), set(), 0.0
    for _ in range(groups):
        rng.shuffle(names)
        for pair in zip(names[::2], names[1::2], strict=True):
            found |= _share(standings, dict.fromkeys(pair, honest), rng, rng.random())
        highest = max(highest, *(max(standings.of(name).selection) for name in names))
    return len(found), highest


def found_among(selectors: int, others: int, rng: random.Random) -> dict[str, int]:
    """Return how many of each kind are banned within 2,000 rounds, when many keys send the better of two."""
    standings = Standings({})
    keys = {f"selector {n}": STRATEGIES["better of two"] for n in range(selectors)} | dict.fromkeys(
        map(str, range(others)), honest
    )
    for _ in range(2000):
        names = rng.sample([key for key in keys if key not in standings.bans], len(keys) - len(standings.bans))
        for pair in zip(names[::2], names[1::2], strict=False):
            for key in _share(standings, {key: keys[key] for key in pair}, rng, rng.random()):
                standings.ban(key, "")
    honest_found = sum(keys[key] is honest for key in standings.bans)
    return {"selectors_found": len(standings.bans) - honest_found, "honest_found": honest_found}


def report() -> dict[str, Any]:
    """Return rows for one key with each strategy, for swarms of many that select, and for honest keys."""
    rng, rows = random.Random(0), {}
    cases = [(name, strategy, rng.random) for name, strategy in STRATEGIES.items()]
    cases.append(("better of two, at a pass rate of 0.1", STRATEGIES["better of two"], lambda: 0.1))
    for name, strategy, pass_rate in cases:
        groups, framed = zip(*(groups_until_found(strategy, rng, pass_rate) for _ in range(_TRIALS)), strict=True)
        rows[name] = {"median": median(groups), "longest": max(groups), "mates_found": sum(framed)}
    found, highest = honest_keys_found(rng, _HONEST_KEYS, _HONEST_GROUPS)
    return {
        "selectors": rows,
        "swarms": {f"{count} selectors of 60 keys": found_among(count, 60 - count, rng) for count in (6, 20, 30, 40)},
        "honest": {"keys": _HONEST_KEYS, "groups": _HONEST_GROUPS, "found": found, "highest": highest},
    }


def _share(standings: Standings, keys: dict[str, Strategy], rng: random.Random, pass_rate: float) -> set[str]:
    rewards = {key: strategy(lambda: float(rng.random() < pass_rate)) for key, strategy in keys.items()}
    return {key for key, standing in standings.compare_rewards(rewards).items() if standing.selects}

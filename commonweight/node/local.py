"""Nodes on the operator's own machine. Each is the daemon that a volunteer runs."""

import os
from pathlib import Path

from commonweight.protocol.invite import Invite
from commonweight.runtime.children import Children


async def start_local_nodes(children: Children, invite: Invite, homes: Path, count: int) -> None:
    for number in range(1, count + 1):
        options = ["--home", str(homes.absolute() / str(number)), "--threads", str(max(_cores() // count, 1))]
        await children.start(f"node {number}", "commonweight", "node", str(invite), *options)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

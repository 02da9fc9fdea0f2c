"""Nodes on the operator's own machine. Each is the daemon that a volunteer runs."""

import os
from pathlib import Path

from commonweight.node.daemon import KEY_NAME
from commonweight.protocol.ids import PeerId
from commonweight.protocol.invite import Invite
from commonweight.runtime.processes import Children
from commonweight.swarm.home import load_identity


async def start_local_nodes(children: Children, invite: Invite, homes: Path, count: int) -> list[PeerId]:
    nodes = []
    for number in range(1, count + 1):
        home = homes.absolute() / str(number)
        nodes.append(load_identity(home / KEY_NAME).peer_id)
        options = ["--home", str(home), "--threads", str(max(_cores() // (count + 1), 1))]  # the trainer has a share
        options += ["--engine", "transformers"]  # vLLM would take nearly all of the GPU that the trainer is on
        await children.keep_running(f"node {number}", "commonweight", "node", str(invite), *options)
    return nodes


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

"""What torchrun starts on each device. The first rank takes the coordinator's calls, and all carry them out."""

import logging
import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any

from commonweight.runtime.terminal import set_up_process
from commonweight.runtime.workers import Reply, Service, exit_with_parent, receive_calls, send_reply

_FOR_EVER = timedelta(days=3650)  # the trainer may wait for nodes as long as it takes
_COLLECTIVE_TIMEOUT = timedelta(hours=1)  # the first rank may be downloading the model
_ALONE_S = 30.0

log = logging.getLogger("commonweight")


def main(folder: str, *devices: str) -> None:
    exit_with_parent()
    set_up_process()
    import torch
    import torch.distributed as dist

    from commonweight.model.devices import pick_device
    from commonweight.trainer.ranks import Ranks

    device = pick_device(devices[int(os.environ["LOCAL_RANK"])])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
        init_method=f"file://{folder}/ranks" if os.environ["GROUP_WORLD_SIZE"] == "1" else "env://",
        timeout=_COLLECTIVE_TIMEOUT,
        world_size=int(os.environ["WORLD_SIZE"]),
        rank=int(os.environ["RANK"]),
    )
    control = dist.new_group(backend="gloo", timeout=_FOR_EVER)
    service = Service("commonweight.trainer.trainer:Trainer", ranks=Ranks(device))

    with socket.socket(socket.AF_UNIX) as connection:
        calls: Iterator[bytes] = iter(())
        if is_first := dist.get_rank() == 0:
            connection.connect(f"{folder}/calls")
            calls = receive_calls(connection)
        else:
            log.setLevel(logging.WARNING)
        while True:
            call = [next(calls, None)]
            dist.broadcast_object_list(call, group=control, group_src=0)
            if call[0] is None:
                return
            reply = _agree(service.answer(call[0]), control)
            if is_first:
                send_reply(connection, reply)


def _agree(reply: Reply, control: Any) -> Reply:
    """Any rank's error is the answer. If the others are left waiting for that rank, all must end instead."""
    import torch.distributed as dist

    def give_up() -> None:
        log.warning("Rank %d of the trainer has failed: %s", dist.get_rank(), reply.error and reply.error[1])
        os._exit(1)

    alone = threading.Timer(_ALONE_S, give_up)
    if reply.error:
        alone.start()
    errors = [reply.error] * dist.get_world_size()
    dist.all_gather_object(errors, reply.error, group=control)
    alone.cancel()
    return next((Reply(error=error) for error in errors if error), reply)


if __name__ == "__main__":
    with suppress(ConnectionError):
        main(*sys.argv[1:])

"""A volunteer's commands: `node`, `id` and `clear-cache`."""

import asyncio
import logging
import os
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

from commonweight.errors import CommonweightError, UsageError
from commonweight.ledger.reader import LEDGER_NAME
from commonweight.model.worker import find_gpus
from commonweight.node.daemon import KEY_NAME, NodeSettings, node_identity, volunteer
from commonweight.node.resources import ResourceCaps
from commonweight.protocol.invite import Invite
from commonweight.protocol.limits import MAX_NAME_CHARACTERS
from commonweight.runtime.files import lock_folder
from commonweight.runtime.processes import Children, run_until_stopped, stop_with_parent_if_child
from commonweight.runtime.terminal import LABEL_VARIABLE, expect_free_cores, human_bytes
from commonweight.weights.store import Store

_DEVICE_HOME = "device-{}"

log = logging.getLogger(__name__)


def node(options: Namespace) -> None:
    """Run a node, or one for each of several devices."""
    invite = Invite.parse(options.invite)
    stop_with_parent_if_child()
    caps = ResourceCaps(
        options.max_upload, options.max_download, options.max_disk, options.max_memory, options.max_engine_memory
    )
    if options.device == "all" or "," in options.device:
        run_until_stopped(lambda _: _one_node_for_each_device(options))
        return
    if LABEL_VARIABLE not in os.environ:  # or it has siblings
        expect_free_cores()
    settings = NodeSettings(
        options.home,
        options.device,
        options.threads,
        options.engine,
        options.tensor_parallel,
        options.exact,
        listen=options.listen,
        announce=options.announce,
        name=options.name,
        caps=caps,
    )
    run_until_stopped(lambda _: volunteer(invite, settings))


def print_id(options: Namespace) -> None:
    print(node_identity(options.home).peer_id)


def clear_cache(options: Namespace) -> None:
    """Delete the weights in a stopped node's home, and in those of its devices."""
    folders = [options.home, *sorted(options.home.glob(_DEVICE_HOME.format("*")))]
    homes = [home for home in folders if (home / KEY_NAME).exists() and not (home / LEDGER_NAME).exists()]
    if not homes:
        raise UsageError(f"{options.home} is not a node's home; name one with --home.")
    with ExitStack() as stack:
        for home in homes:
            stack.enter_context(lock_folder(home, "stop the node first"))
        freed = sum(Store(home).clear() for home in homes)
    log.info("Freed %s of weights; the key and the receipts stay", human_bytes(freed))


async def _one_node_for_each_device(options: Namespace) -> None:
    devices = options.device.split(",")
    if options.device == "all":
        gpus = [gpu.device for gpu in await find_gpus()]
        if not (devices := gpus[: len(gpus) - options.tensor_parallel + 1 : options.tensor_parallel]):
            raise UsageError(f"PyTorch finds {len(gpus)} CUDA GPUs here, too few for a node; leave out --device all.")
    async with Children() as children:
        nodes = []
        for number, device in enumerate(devices):
            flags = _flags_for_device(options, number, device, len(devices))
            nodes.append(await children.keep_running(f"{number}: {device}", "commonweight", "node", *flags))
        statuses = await asyncio.gather(*nodes)
    if failed := sum(map(bool, statuses)):
        raise CommonweightError(f"{failed} of {len(devices)} nodes stopped with an error, which is shown above.")


def _flags_for_device(options: Namespace, number: int, device: str, count: int) -> list[str]:
    """Return one device's arguments to `node`. The caps on rates and disk are divided, and only the first listens."""
    home: Path = options.home.absolute() / _DEVICE_HOME.format(number)
    suffix = f" {number}"
    values = {
        "home": home,
        "device": device,
        "engine": options.engine,
        "tensor-parallel": options.tensor_parallel,
        "threads": options.threads,
        "name": options.name and options.name[: MAX_NAME_CHARACTERS - len(suffix)] + suffix,
        "max-upload": options.max_upload and f"{options.max_upload / count / 1000:.3f}kB/s",
        "max-download": options.max_download and f"{options.max_download / count / 1000:.3f}kB/s",
        "max-disk": options.max_disk and f"{options.max_disk / count / 1000:.3f}kB",
        "max-memory": options.max_memory and f"{options.max_memory / 1000:.3f}kB",
        "max-engine-memory": options.max_engine_memory and f"{options.max_engine_memory / 1000:.3f}kB",
    }
    flags = [f"--{flag}={value}" for flag, value in values.items() if value] + ["--exact"] * options.exact
    if number == 0:
        flags += [f"--{flag}={address}" for flag in ("listen", "announce") for address in getattr(options, flag)]
    return [options.invite, *flags]

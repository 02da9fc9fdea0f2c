"""The `[dashboard]` and `[metrics]` sections of run.toml."""

import re
from typing import Annotated

from msgspec import Meta, Struct

USUAL_ADDRESS = "127.0.0.1:7470"

_HOST = r"[A-Za-z0-9_.-]{1,253}|\[[0-9A-Fa-f:.]{2,45}]"


class DashboardConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    listen: Annotated[
        str | None, Meta(description=f"HOST:PORT. Without it, {USUAL_ADDRESS}, or any free port if that one is taken.")
    ] = None
    hosts: Annotated[
        list[str], Meta(description="The names that visitors reach it by, besides loopback and the host in `listen`.")
    ] = []

    def __post_init__(self) -> None:
        if self.listen is not None:
            split_address(self.listen)
        for host in self.hosts:
            if not re.fullmatch(_HOST, host):
                raise ValueError(f"{host!r} is not a host's name; write it like run.example.org, with no port or path")


class MetricsConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    tensorboard: Annotated[
        bool, Meta(description="Write TensorBoard's events to `tensorboard/` in the run's folder.")
    ] = False
    wandb_project: Annotated[
        Annotated[str, Meta(min_length=1)] | None, Meta(description="Send metrics to this Weights & Biases project.")
    ] = None


def split_address(address: str) -> tuple[str, int]:
    """An IPv6 host keeps its brackets."""
    found = re.fullmatch(rf"({_HOST}):([0-9]{{1,5}})", address)
    if not found or int(found[2]) >= 1 << 16:
        raise ValueError(f"{address!r} is not HOST:PORT; write it like {USUAL_ADDRESS}")
    return found[1], int(found[2])

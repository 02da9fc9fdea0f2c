"""The `[devices]` section of run.toml, which divides one machine between the parts of a run."""

import re
from typing import Annotated

from msgspec import Meta, Struct

from commonweight.trainer.cluster import Cluster, is_meeting

_MAX_PROCESSES = 64


class DevicesConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    trainer: Annotated[
        list[str],
        Meta(max_length=_MAX_PROCESSES, description="One rank on each, in place of `train.device`: cpu or cuda:N."),
    ] = []
    trainer_machines: Annotated[
        int, Meta(ge=1, le=1024, description="This one, and those that run `commonweight trainer`.")
    ] = 1
    trainer_meeting: Annotated[
        str | None, Meta(description="This machine's HOST:PORT, on a private network, where they meet.")
    ] = None
    verifiers: Annotated[
        list[str],
        Meta(max_length=_MAX_PROCESSES, description="One replay process on each, in place of `verification.device`."),
    ] = []
    judge: Annotated[str | None, Meta(description="For every local judge, in place of its own `device`.")] = None

    def __post_init__(self) -> None:
        for name in (*self.trainer, *self.verifiers, *([] if self.judge is None else [self.judge])):
            if not re.fullmatch(r"cpu|mps|cuda(:(0|[1-9][0-9]{0,3}))?", name):
                raise ValueError(f"{name[:40]!r} is not a device; use cpu, mps, cuda or cuda:N")
        if self.trainer_machines > 1 and not is_meeting(self.trainer_meeting or ""):
            raise ValueError("`trainer_machines` needs a `trainer_meeting`, such as 10.0.0.1:29500")
        if "mps" in self.trainer and len(self.trainer) * self.trainer_machines > 1:
            raise ValueError("the trainer can't be divided on mps; give it one device")
        ranks = [full_name(name) for name in self.trainer]
        if len({name.partition(":")[0] for name in ranks}) > 1:
            raise ValueError("`trainer` mixes kinds of device; list only GPUs, or only cpu")
        if shared := next((name for name in ranks if name != "cpu" and ranks.count(name) > 1), None):
            raise ValueError(f"`trainer` names {shared} twice; each rank needs a GPU of its own")

    @property
    def cluster(self) -> Cluster:
        return Cluster(self.trainer_machines, self.trainer_meeting)


def full_name(device: str) -> str:
    """One spelling for each device."""
    return {"cuda": "cuda:0", "cpu:0": "cpu", "mps:0": "mps"}.get(device, device)

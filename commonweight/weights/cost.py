"""What following a run takes, from one of its manifests."""

from collections.abc import Iterable
from typing import NamedTuple

from commonweight.protocol.messages import File, Manifest

SPARE_SHARE = 0.05  # for patches, manifests and lists of blocks
_SPARE_BYTES = 1 << 20


class Cost(NamedTuple):
    download_bytes: int
    step_bytes: int | None  # unknown before the first step
    disk_bytes: int  # the policy in use, and the next


def cost_of(manifest: Manifest) -> Cost:
    size = total_size(manifest.shards)
    step = min(total_size(manifest.patches[0].files), size) if manifest.patches else None
    return Cost(size, step, round((2 + SPARE_SHARE) * size) + _SPARE_BYTES)


def total_size(files: Iterable[File]) -> int:
    return sum(file.size for file in files)

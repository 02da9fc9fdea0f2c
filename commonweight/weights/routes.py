"""The cheapest way to a policy: by patches from one that is on disk, whole or in part, or else by its shards."""

from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

from commonweight.protocol.ids import Cid
from commonweight.protocol.messages import File
from commonweight.weights.cost import total_size
from commonweight.weights.fanout.bundle import Bundle
from commonweight.weights.store import Policy

_MAX_CHAIN = 1024


class Route(NamedTuple):
    base: Policy
    patches: list[Bundle]  # in the order that they apply


async def find_route(
    target: Policy,
    known: Iterable[Policy],
    bytes_on_disk: Callable[[File], int],
    manifest: Callable[[Cid], Awaitable[Policy]],
) -> Route | None:
    """None if no chain of patches is smaller than what it spares us. Reads only as many manifests as could matter."""
    shards = target.message.shards
    lacking = [index for index, shard in enumerate(shards) if not bytes_on_disk(shard)]
    bases = {base.id: base for base in known if _sizes(base) == _sizes(target)}
    spared = {cid: sum(bytes_on_disk(base.message.shards[index]) for index in lacking) for cid, base in bases.items()}

    best, best_gain, cost = None, 0, 0
    chain: list[Bundle] = []
    policy = target
    while policy.message.patches and len(chain) < _MAX_CHAIN:
        patch = policy.message.patches[0]
        if len(patch.files) != len(shards):
            break
        chain.append(Bundle(policy, patch))
        cost += total_size(patch.files)
        if (gain := spared.pop(patch.base, 0) - cost) > best_gain:
            best, best_gain = Route(bases[patch.base], chain[::-1]), gain
        older = (size for cid, size in spared.items() if bases[cid].message.version < policy.message.version)
        if max(older, default=0) - cost <= best_gain:
            break
        policy = await manifest(patch.base)
    return best


def _sizes(policy: Policy) -> list[int]:
    return [shard.size for shard in policy.message.shards]

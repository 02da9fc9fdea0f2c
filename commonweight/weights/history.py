"""The operator's chain of patches, from which any past policy can be rebuilt after its shards were pruned."""

import shutil
from pathlib import Path

from commonweight.errors import CommonweightError
from commonweight.protocol.messages import File, Manifest, Patch
from commonweight.weights.patches import apply_patch, make_patch
from commonweight.weights.store import Policy, Store, file_id


def patch_from(base: Policy, shards: list[File], store: Store) -> Patch | None:
    """None if the shards are laid out differently from the base's, or the base's are gone."""
    files = []
    with store.scratch() as scratch:
        try:
            for old, new in zip(base.message.shards, shards, strict=True):
                make_patch(store.path(old.id), store.path(new.id), scratch / "patch")
                files.append(store.adopt(scratch / "patch"))
        except (ValueError, FileNotFoundError):
            return None
    return Patch(base.id, files)


def rebuild(manifest: Manifest, store: Store, targets: list[Path]) -> None:
    """Write the policy's shards to `targets`, checked against their ids. The store is only read."""
    chain: list[Patch] = []
    start = manifest
    while not store.holds(start.shards):
        if not start.patches:
            raise CommonweightError(f"The shards of policy {start.version} are missing from the store.")
        chain.append(start.patches[0])
        start = store.policy(start.patches[0].base).message
    for index, target in enumerate(targets):
        shutil.copyfile(store.path(start.shards[index].id), target)
        for patch in reversed(chain):
            patched = target.with_suffix(".patched")
            apply_patch(target, store.path(patch.files[index].id), patched)
            patched.replace(target)
        if file_id(target) != manifest.shards[index].id:
            raise CommonweightError(f"The store is damaged: shard {index} of policy {manifest.version} has another id.")

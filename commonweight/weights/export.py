"""Writes a policy as a folder that plain transformers loads."""

import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from safetensors import safe_open

from commonweight.errors import UsageError
from commonweight.protocol.messages import Manifest
from commonweight.weights.history import rebuild_in
from commonweight.weights.store import Store

Merge = Callable[[list[Path], Path], list[Path]]  # from a LoRA policy's shards and a folder, to plain shards in it


def export_policy(
    manifest: Manifest, store: Store, tokenizer: Path, target: Path, card: str = "", merge: Merge | None = None
) -> None:
    """`target` appears whole or not at all."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{target} already exists; name a new or empty folder.")
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".export-") as scratch:
        folder = Path(shutil.copytree(tokenizer, Path(scratch, "model")))
        (folder / "config.json").write_text(manifest.config)
        if card:
            (folder / "README.md").write_text(card, encoding="utf-8")
        shards = rebuild_in(Path(scratch), manifest, store)
        if merge:
            shards = merge(shards, Path(scratch))
        count = len(shards)
        names = [f"model-{number:05}-of-{count:05}" for number in range(1, count + 1)] if count > 1 else ["model"]
        shards = [shard.replace(folder / f"{name}.safetensors") for shard, name in zip(shards, names, strict=True)]
        if count > 1:
            _write_index(shards, folder / "model.safetensors.index.json")
        folder.replace(target)


def _write_index(shards: list[Path], index: Path) -> None:
    weight_map: dict[str, str] = {}
    for shard in shards:
        with safe_open(shard, framework="numpy") as tensors:
            weight_map |= dict.fromkeys(tensors.keys(), shard.name)
    metadata = {"total_size": sum(shard.stat().st_size for shard in shards)}
    index.write_text(json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2))

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from commonweight.errors import CommonweightError, ProtocolError, UnreachableError
from commonweight.protocol.envelope import sign
from commonweight.protocol.ids import Identity, content_id
from commonweight.protocol.messages import FULL_WEIGHTS, Manifest, Patch
from commonweight.weights.export import export_policy
from commonweight.weights.follower import Follower
from commonweight.weights.history import patch_from
from commonweight.weights.store import Store, file_id

RUN, OPERATOR = content_id(b"run"), Identity.generate()


def new_store(folder):
    folder.mkdir()
    store = Store(folder)
    store.create()
    return store


class Origin:
    """Publishes policies of two shards, the first of which has three blocks."""

    def __init__(self, folder):
        self.store, self.policies, self.served = new_store(folder), [], []
        self.weights = {"a": np.arange(1_200_000).astype("u2"), "b": np.arange(1000).astype("u2")}
        self.spoil = lambda file, index, block: block

    def publish(self, signer=OPERATOR, patch=None):
        shards, version = [], len(self.policies)
        with self.store.scratch() as scratch:
            for name, values in self.weights.items():
                values[version::500] += 1
                save_file({name: values}, scratch / name)
                shards.append(self.store.adopt(scratch / name))
        patches = [patch or patch_from(self.policies[-1], shards, self.store)] if self.policies else []
        manifest = Manifest(version, version, None, FULL_WEIGHTS, None, "{}", shards, patches)
        self.policies.append(sign(signer, RUN, manifest))
        self.store.put(self.policies[-1].raw)
        return self.policies[-1]

    async def fetch_block(self, file, index):
        block = self.spoil(file, index, self.store.read_block(file, index))
        self.served.append(len(block))
        return block


@pytest.fixture
def origin(tmp_path):
    return Origin(tmp_path / "origin")


@pytest.fixture
def store(tmp_path):
    return new_store(tmp_path / "node")


async def follow(origin, store, policy):
    origin.served.clear()
    follower = Follower(store, origin.fetch_block, RUN, OPERATOR.peer_id)
    await follower.fetch((await follower.manifest(policy.id)).message)
    assert [file_id(path) for path in store.paths(policy.message.shards)] == [s.id for s in policy.message.shards]
    return sum(origin.served)


async def test_a_newcomer_gets_the_shards_and_from_then_on_only_patches(origin, store):
    origin.publish()
    whole = await follow(origin, store, origin.publish())
    assert 2_400_000 < whole < 2_410_000
    skipped = origin.publish()
    assert await follow(origin, store, origin.publish()) < whole / 50
    assert not store.holds(skipped.message.shards)


async def test_a_wrong_block_is_not_kept_and_the_good_ones_are_not_fetched_again(origin, store):
    policy = origin.publish()
    origin.spoil = lambda file, index, block: b"x" * len(block) if index == 2 else block
    with pytest.raises(ProtocolError, match=r"Block 2 .* wrong hash"):
        await follow(origin, store, policy)
    assert not store.holds(policy.message.shards[:1])
    origin.spoil = lambda file, index, block: block
    assert await follow(origin, store, policy) < 400_000


async def test_a_patch_that_gives_other_weights_is_replaced_by_the_shards(origin, store):
    origin.publish()
    await follow(origin, store, second := origin.publish())
    misleading = Patch(second.id, second.message.patches[0].files)
    assert await follow(origin, store, origin.publish(patch=misleading)) > 2_400_000


async def test_a_manifest_by_another_key_is_refused(origin, store):
    with pytest.raises(ProtocolError, match="not signed by"):
        await follow(origin, store, origin.publish(signer=Identity.generate()))


async def test_a_pruned_shard_is_nobodys_fault(origin, store):
    policy = origin.publish()
    origin.store.remove([policy.message.shards[0].id])
    with pytest.raises(UnreachableError, match="no longer holds"):
        await follow(origin, store, policy)


async def test_weights_that_do_not_fit_the_disk_are_refused_before_the_download(origin, store, monkeypatch):
    monkeypatch.setattr(store, "free_bytes", lambda: 1000)
    with pytest.raises(CommonweightError, match=r"need 2\.4 MB"):
        await follow(origin, store, origin.publish())
    assert sum(origin.served) < 1000


def test_a_pruned_policy_is_exported_from_the_first_and_the_patches(origin, tmp_path):
    policies = [origin.publish() for _ in range(3)]
    origin.store.remove(shard.id for policy in policies[1:] for shard in policy.message.shards)
    (tmp_path / "tokenizer").mkdir()
    export_policy(policies[2].message, origin.store, tmp_path / "tokenizer", tmp_path / "out")
    assert (load_file(tmp_path / "out" / "model-00001-of-00002.safetensors")["a"] == origin.weights["a"]).all()
    assert '"b": "model-00002-of-00002.safetensors"' in (tmp_path / "out" / "model.safetensors.index.json").read_text()

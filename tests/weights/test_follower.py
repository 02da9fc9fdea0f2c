"""One node and the origin. Each `follow` is a new process, which knows only what is on its disk."""

import asyncio

import pytest
from safetensors.numpy import load_file

from commonweight.errors import ProtocolError
from commonweight.protocol.limits import BLOCK_BYTES
from commonweight.protocol.messages import Patch
from commonweight.weights import follower as follower_module
from commonweight.weights import picker
from commonweight.weights.exchange import GoneError, OutdatedError
from commonweight.weights.follower import Follower
from commonweight.weights.history import export_policy, patch_from
from tests.weights.origin import holds


@pytest.fixture
def follow(origin, store, new_line):
    line = new_line()

    async def follow(policy, **options):
        """Returns the share of the model that the origin sent."""
        origin.sent.clear()
        follower = Follower(line, store)
        await follower.fetch(await follower.manifest(policy.id), **options)
        assert holds(store, policy)
        return origin.sent.total() / origin.size

    return follow


def cut_off_after(origin, count, then):
    """Whole blocks of a shard beyond the first `count` are replaced by what `then` gives."""
    sent = []

    async def on_send(fetch, block):
        if len(block) == BLOCK_BYTES:
            if len(sent) == count:
                return await then(block)
            sent.append(fetch)
        return block

    origin.on_send = on_send


async def gone(block):
    return b""


async def test_a_newcomer_gets_the_shards_and_from_then_on_only_patches(origin, store, follow):
    origin.publish()
    assert 1 < await follow(origin.publish()) < 1.001
    skipped = origin.publish()
    assert await follow(origin.publish()) < 0.02
    assert not store.holds(skipped.message.shards)


async def test_a_chain_that_is_larger_than_the_shards_is_not_taken(origin, follow):
    await follow(origin.publish())
    origin.publish(every=1)
    assert 1 < await follow(origin.publish(every=1)) < 1.001


async def test_a_wrong_block_is_not_kept_and_the_good_ones_are_not_fetched_again(origin, store, follow):
    async def spoil(block):
        return bytes(len(block))

    policy = origin.publish()
    cut_off_after(origin, 4, spoil)
    with pytest.raises(ProtocolError, match="wrong hash"):
        await follow(policy)
    assert not store.holds(policy.message.shards[:1])
    del origin.on_send
    assert await follow(policy) < 0.5


async def test_a_patch_that_gives_other_weights_is_replaced_by_the_shards(origin, follow, caplog):
    origin.publish()
    await follow(second := origin.publish())
    assert await follow(origin.publish(patches=[Patch(second.id, second.message.patches[0].files)])) > 1
    assert "wrong id" in caplog.text


async def test_a_chain_with_a_lost_manifest_is_replaced_by_the_shards(origin, follow):
    await follow(origin.publish())
    origin.store.remove([origin.publish().id])
    assert await follow(origin.publish()) > 1


async def test_a_shard_that_was_damaged_on_disk_is_mended_with_one_block(origin, store, follow):
    await follow(policy := origin.publish())
    with store.path(policy.message.shards[0].id).open("r+b") as shard:
        shard.seek(3 * BLOCK_BYTES)
        shard.write(b"rot")
    assert await follow(policy) * origin.size == pytest.approx(BLOCK_BYTES)


async def test_o3_a_download_whose_shards_are_pruned_moves_on_and_loses_nothing(origin, store, follow):
    origin.publish()
    cut_off_after(origin, 5, gone)
    with pytest.raises(GoneError, match="no longer holds"):
        await follow(pruned := origin.publish())
    del origin.on_send
    origin.publish()
    assert await follow(origin.publish()) < 0.4
    assert not store.unfinished_path(pruned.message.shards[0].id).exists()


async def test_a_download_that_no_peer_feeds_gives_way_to_a_newer_policy(origin, follow, monkeypatch):
    monkeypatch.setattr(follower_module, "PATIENCE_S", 0)
    monkeypatch.setattr(picker, "STARVED_S", 0)
    stalled = asyncio.Event()

    async def stall(block):
        stalled.set()
        await asyncio.Event().wait()

    cut_off_after(origin, 5, stall)
    with pytest.raises(OutdatedError):
        await follow(origin.publish(), is_outdated=stalled.is_set)
    del origin.on_send
    assert await follow(origin.publish()) < 0.4


async def test_a_past_policy_is_fetched_as_the_first_and_the_patches(origin, store, new_line):
    policies = [origin.publish() for _ in range(4)]
    origin.store.remove(shard.id for policy in policies[1:3] for shard in policy.message.shards)
    await Follower(new_line(), store).fetch_past(policies[2])
    assert holds(store, policies[2])


def test_a_damaged_base_gives_no_patch(origin):
    first, second = origin.publish(), origin.publish()
    with origin.store.path(first.message.shards[0].id).open("r+b") as shard:
        shard.seek(BLOCK_BYTES)
        shard.write(b"rot")
    assert patch_from(first, second.message.shards, origin.store) is None


def test_a_pruned_policy_is_exported_from_the_first_and_the_patches(origin, tmp_path):
    policies = [origin.publish() for _ in range(3)]
    origin.store.remove(shard.id for policy in policies[1:] for shard in policy.message.shards)
    (tmp_path / "tokenizer").mkdir()
    export_policy(policies[2].message, origin.store, tmp_path / "tokenizer", tmp_path / "out")
    assert (load_file(tmp_path / "out" / "model-00001-of-00002.safetensors")["a"] == origin.weights["a"]).all()
    assert '"b": "model-00002-of-00002.safetensors"' in (tmp_path / "out" / "model.safetensors.index.json").read_text()

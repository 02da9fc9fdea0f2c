import asyncio

import pytest
from msgspec.structs import replace

from commonweight.errors import ProtocolError
from commonweight.model.loading import write_policy
from commonweight.rollout.client import EngineClient, engine_worker
from commonweight.rollout.interface import EngineInfo, EngineSettings, SampledTurn, TurnRequest
from commonweight.runtime.tasks import Change, in_background
from tests.tiny import tiny_model

SHORT = [TurnRequest([1, 2, 3], bytes([seed]) * 32, 1.0, 4, []) for seed in range(3)]
ENDLESS = [TurnRequest([4], bytes(32), 1.0, 10**5, [])]


async def test_orders_overtake_a_long_one_survive_a_crash_and_never_mix_policies(tmp_path):
    models = [tiny_model("llama", seed=seed, max_position_embeddings=10**6) for seed in range(2)]
    old, new = (write_policy(model, tmp_path / str(number)) for number, model in enumerate(models))
    async with engine_worker("transformers", EngineSettings("float32", "cpu", 1)) as engine:
        on_old, on_new = [
            await engine.call_on(each, "generate", SHORT, returns=list[SampledTurn]) for each in (old, new)
        ]
        sampling = Change()
        batching = EngineClient(engine, await engine.call("describe", returns=EngineInfo), lambda _: sampling.notify())

        async def tokens(policy):
            return [turn.tokens for turn in await batching.sample(policy, SHORT)]

        async with in_background(batching.run()):
            endless = asyncio.create_task(batching.sample(old, ENDLESS))
            await sampling.wait()
            later = asyncio.create_task(tokens(new))
            assert await tokens(old) == [turn.tokens for turn in on_old]
            engine._process.kill()
            assert await tokens(old) == [turn.tokens for turn in on_old]
            assert not endless.done() and not later.done()
            endless.cancel()
            assert await later == [turn.tokens for turn in on_new] != [turn.tokens for turn in on_old]
            with pytest.raises(ProtocolError):
                await batching.sample(replace(old, config="{}"), SHORT)
            assert await tokens(new) == [turn.tokens for turn in on_new]

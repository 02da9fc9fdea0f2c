from contextlib import AsyncExitStack

import pytest

from commonweight.protocol.ids import Identity
from commonweight.swarm.host import Swarm
from tests.swarm.peers import ECHO, LOOPBACK, MIB, echo


@pytest.fixture
async def start():
    async with AsyncExitStack() as stack:

        async def start(identity=None, **options):
            swarm = await stack.enter_async_context(Swarm(identity or Identity.generate(), **options))
            await swarm.serve(ECHO, echo, max_request_bytes=MIB)
            return swarm

        yield start


@pytest.fixture
async def pair(start):
    server = await start(listen=LOOPBACK)
    return server, await start(entry_peers=await server.addresses())

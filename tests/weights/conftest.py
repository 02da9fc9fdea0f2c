import pytest

from commonweight.protocol.ids import Identity
from tests.weights.origin import OPERATOR, Line, Origin, Wire, new_store


@pytest.fixture
def handlers():
    return {}


@pytest.fixture
async def origin(tmp_path, handlers):
    origin = Origin(tmp_path / "origin", blocks=8)
    await origin.serve(Wire(handlers, OPERATOR.peer_id))
    return origin


@pytest.fixture
def new_line(handlers):
    def new_line(dialable=True):
        identity = Identity.generate()
        return Line(Wire(handlers, identity.peer_id, dialable), identity)

    return new_line


@pytest.fixture
def store(tmp_path):
    return new_store(tmp_path / "node")

"""The command line, whose node computes in the run's precision even on a CPU."""

from unittest.mock import patch

from commonweight.cli.main import main
from commonweight.node import daemon
from commonweight.rollout.client import EngineClient

if __name__ == "__main__":
    with patch.object(daemon, "EngineClient", lambda _, *rest: EngineClient("tests.half_engine:HalfEngine", *rest)):
        main()

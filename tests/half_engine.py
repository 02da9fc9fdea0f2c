"""Computes in the run's precision even on a CPU, as our engine does only on a GPU."""

import sys
from unittest.mock import patch

from commonweight.rollout.interface import EngineSettings
from commonweight.rollout.transformers_engine import TransformersEngine


class HalfEngine(TransformersEngine):
    def __init__(self, settings: EngineSettings):
        with patch.object(sys.modules[TransformersEngine.__module__], "compute_precision", lambda _, given: given):
            super().__init__(settings)

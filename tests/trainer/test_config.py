import math

import msgspec
import pytest

from commonweight.trainer.config import TrainConfig

_FLOATS = [field.name for field in msgspec.structs.fields(TrainConfig) if isinstance(field.default, float)]


@pytest.mark.parametrize(
    "settings",
    [
        *({name: value} for name in _FLOATS for value in (math.nan, math.inf, -1.0)),
        {"clip_delta": 1.1},
        {"threads": 0},
        {"learning_rat": 1e-6},
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(settings):
    with pytest.raises(msgspec.ValidationError, match=next(iter(settings))):
        msgspec.convert(settings, TrainConfig)

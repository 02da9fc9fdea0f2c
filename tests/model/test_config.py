import json

import pytest

from commonweight.model.config import context_length, vocab_size

LONG_ROPE = {"rope_type": "longrope", "original_max_position_embeddings": 4}


@pytest.mark.parametrize(
    ("settings", "context"),
    [
        ({"vocab_size": 7, "n_positions": 9}, 9),
        ({"vocab_size": 1, "text_config": {"vocab_size": 7, "max_position_embeddings": 9}}, 9),
        ({"vocab_size": 7, "max_position_embeddings": 9, "rope_parameters": LONG_ROPE}, 4),
        ({"vocab_size": 7}, None),
    ],
)
def test_sizes_are_read_from_the_config(settings, context):
    assert (vocab_size(json.dumps(settings)), context_length(json.dumps(settings))) == (7, context)

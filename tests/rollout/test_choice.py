import pytest

from commonweight.errors import UsageError
from commonweight.rollout.choice import choose


@pytest.mark.parametrize(
    ("wanted", "device", "gpus", "installed", "engine", "reason"),
    [
        ("auto", "cuda", 1, "0.33.1", "vllm", "is a CUDA GPU"),
        ("auto", "cuda", 2, "0.33.0", "vllm", "--tensor-parallel"),
        ("auto", "cuda", 1, None, "transformers", "not installed"),
        ("auto", "cuda", 1, "0.34.0", "transformers", "is 0.34.0"),
        ("auto", "cpu", 1, "0.33.0", "transformers", "not a CUDA GPU"),
        ("transformers", "cuda", 1, "0.33.0", "transformers", "--engine"),
    ],
)
def test_the_engine_is_chosen_with_a_reason(wanted, device, gpus, installed, engine, reason):
    choice = choose(wanted, device, gpus, installed)
    assert choice.engine == engine and reason in choice.reason


@pytest.mark.parametrize(
    ("wanted", "device", "gpus", "installed", "message"),
    [
        ("vllm", "cuda", 1, None, "pip install"),
        ("auto", "cuda", 2, None, "--tensor-parallel asks for vLLM"),
        ("transformers", "cuda", 2, "0.33.0", "Only vLLM divides"),
    ],
)
def test_what_cannot_be_had_is_refused(wanted, device, gpus, installed, message):
    with pytest.raises(UsageError, match=message):
        choose(wanted, device, gpus, installed)

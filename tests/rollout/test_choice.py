import pytest

from commonweight.errors import UsageError
from commonweight.rollout.choice import choose
from commonweight.rollout.interface import EngineSettings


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
    choice = choose(wanted, EngineSettings("float16", tensor_parallel=gpus), device, installed)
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
        choose(wanted, EngineSettings("float16", tensor_parallel=gpus), device, installed)


def test_float32s_results_take_the_engine_that_can_split_unless_vllm_is_named():
    terms, exact = EngineSettings("float32"), EngineSettings("float16", exact=True)
    assert {choose("auto", settings, "cuda", "0.33.0").engine for settings in (terms, exact)} == {"transformers"}
    assert choose("vllm", terms, "cuda", "0.33.0").engine == "vllm"
    with pytest.raises(UsageError, match="--engine asks for vLLM, which has no split"):
        choose("vllm", exact, "cuda", "0.33.0")

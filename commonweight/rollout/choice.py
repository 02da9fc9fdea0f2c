"""Chooses the engine that a node runs, and says why. Importing this does not import torch."""

from importlib import metadata
from typing import NamedTuple

from commonweight.errors import CommonweightError, UsageError
from commonweight.rollout.interface import EngineSettings

ENGINES = ("auto", "transformers", "vllm")

_VLLM_SERIES = "0.33"  # its logits processors and workers change from one series to the next
_INSTALL = "run `pip install '.[vllm]'` in Commonweight's folder"


class Choice(NamedTuple):
    engine: str
    reason: str


class CannotServeError(CommonweightError):
    """vLLM can't run on this machine, or can't run this model. The transformers engine may."""

    def __init__(self, reason: str, cause: Exception | None = None) -> None:
        detail = " ".join(f"{type(cause).__name__}: {cause}".split())[:300]
        self.reason = f"{reason} ({detail})" if cause else reason
        super().__init__(f"{self.reason}; use --engine transformers, on one device.")


def choose(wanted: str, settings: EngineSettings, device_type: str, vllm_version: str | None) -> Choice:
    """Pick the engine for `--engine wanted`. Raises `UsageError` if the flags ask for what this machine can't run."""
    obstacle, tensor_parallel = _vllm_obstacle(vllm_version), settings.tensor_parallel
    if tensor_parallel > 1 and (wanted == "transformers" or (wanted == "auto" and device_type != "cuda")):
        raise UsageError("Only vLLM divides a model, and between CUDA devices; leave out --tensor-parallel.")
    if wanted == "transformers":
        return Choice("transformers", "--engine asks for it")
    if wanted == "vllm" or tensor_parallel > 1:
        flag = "--engine" if wanted == "vllm" else "--tensor-parallel"
        if settings.exact:
            raise UsageError(f"{flag} asks for vLLM, which has no split arithmetic; leave it out, or --exact.")
        if obstacle:
            raise UsageError(f"{flag} asks for vLLM, but {obstacle}; {_INSTALL}.")
        return Choice("vllm", f"{flag} asks for it")
    if device_type != "cuda":
        return Choice("transformers", "the device is not a CUDA GPU")
    if settings.lowest_precision == "float32":
        asker = "--exact" if settings.exact else "the run"
        return Choice("transformers", f"{asker} asks for float32's results, and vLLM has no split arithmetic")
    if obstacle:
        return Choice("transformers", f"{obstacle}; to use it, {_INSTALL}")
    return Choice("vllm", "the device is a CUDA GPU, and vLLM is installed")


def installed_vllm() -> str | None:
    """Return the version of vLLM that is installed, without importing it."""
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return None


def _vllm_obstacle(version: str | None) -> str | None:
    if version is None:
        return "vLLM is not installed"
    if not version.startswith(f"{_VLLM_SERIES}."):
        return f"the vLLM installed is {version}, not {_VLLM_SERIES}"
    return None

"""Loads the operator's starting model, and the policies that the trainer publishes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.constants import HF_HUB_DISABLE_PROGRESS_BARS
from huggingface_hub.utils.tqdm import enable_progress_bars
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils.logging import disable_progress_bar

from commonweight.errors import CommonweightError, ProtocolError, UsageError
from commonweight.model.config import PolicyFiles, portable
from commonweight.model.devices import dtype_of, is_out_of_memory, pick_device
from commonweight.model.linear import copy_weight, use_onednn
from commonweight.model.shards import (
    SHARD_BYTES,
    Layout,
    PolicyWeights,
    build_skeleton,
    check_layout,
    checkpoint_tensors,
    unique_tensors,
    write_shards,
)
from commonweight.protocol.precision import Arithmetic, Precision


def load_pretrained(name_or_folder: str, device: torch.device) -> PreTrainedModel:
    """Load a model from the hub or a folder, in float32 and in evaluation mode.

    Raises `UsageError` unless it is a causal model that nodes will be able to load too.
    """
    disable_progress_bar()
    if not HF_HUB_DISABLE_PROGRESS_BARS:
        enable_progress_bars()  # the hub's, as a download can take long
    try:
        settings, _ = PreTrainedConfig.get_config_dict(name_or_folder)
    except (OSError, ValueError):
        settings = {}
    if not settings:
        raise UsageError(f"Can't find the model {name_or_folder!r} as a folder with a config.json, or on the hub.")
    if settings.get("quantization_config"):
        raise UsageError(f"The model {name_or_folder!r} is quantised, and can't be trained; use its original.")
    try:
        skeleton = build_skeleton(json.dumps(portable(settings)))
        model, report = _from_pretrained(skeleton, name_or_folder, dtype=torch.float32)
        looks_ahead = _looks_ahead(model)
    except Exception as error:  # files that can't be read raise many types, from several libraries
        if is_out_of_memory(error):
            raise
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise UsageError(f"Can't load the model {name_or_folder!r}: {reason}.") from None
    if missing := report["missing_keys"]:
        raise UsageError(f"The model {name_or_folder!r} lacks the weight {min(missing)!r}.")
    if looks_ahead:
        raise UsageError(f"The model {name_or_folder!r} attends to later tokens, so it is not a causal model.")
    torch.nn.Module.to(model, device)
    use_onednn(model)
    return model


def config_text(model: PreTrainedModel) -> str:
    """Return the model's config as it is published: portable JSON, for bfloat16 weights.

    Defaults are spelled out, because they may differ in a node's version of transformers.
    """

    def in_bfloat16(settings: dict[str, Any]) -> dict[str, Any]:
        return settings | {"dtype": "bfloat16"} if "dtype" in settings else settings

    settings = json.loads(model.config.to_json_string(use_diff=False), object_hook=in_bfloat16)
    # FSDP swaps the model's class for a subclass of its own.
    model_class = next(each for each in type(model).__mro__ if each.__module__.startswith("transformers."))
    settings |= {"architectures": [model_class.__name__], "dtype": "bfloat16"}
    return json.dumps(portable(settings), indent=2, sort_keys=True)


def write_policy(model: PreTrainedModel, folder: Path, shard_bytes: int = SHARD_BYTES) -> PolicyFiles:
    """Write the model into `folder` as bfloat16 shards, one in memory at a time. Equal weights give equal bytes."""
    config = config_text(model)
    folder.mkdir(parents=True, exist_ok=True)
    tensors = checkpoint_tensors(model, build_skeleton(config))
    return PolicyFiles(config, write_shards(tensors, folder, shard_bytes))


class PolicyModel:
    """Holds one policy at a time, for inference. The operator who published it may be hostile."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._model: PreTrainedModel | None = None
        self._config = ""
        self._layout: Layout = {}
        self._files: PolicyFiles | None = None

    @property
    def model(self) -> PreTrainedModel:
        """The loaded model, which may be another object after each `load`."""
        if self._model is None:
            raise CommonweightError("No policy is loaded.")
        return self._model

    def load(self, policy: PolicyFiles) -> None:
        """Load `policy`, in place if its config and layout are those of the last one.

        Raises `ProtocolError` for a bad config, or for shards that don't fit it. Both are checked before the old
        weights are touched.
        """
        tensors = PolicyWeights(policy.shards, self._device)
        layout, self._files = tensors.layout, policy
        is_same_layout = (policy.config, layout) == (self._config, self._layout)
        if self._model is not None and is_same_layout and self._update_in_place(tensors):
            return
        skeleton = build_skeleton(policy.config)
        check_layout(layout, skeleton)
        self._model = None  # two models may not fit
        try:
            self._model = self._rebuild(skeleton, dict(tensors))
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise CommonweightError(f"The model does not fit in the memory of {self._device}.") from None
            raise
        self._config, self._layout = policy.config, layout

    @contextmanager
    def computing_in(self, precision: Precision) -> Iterator[PreTrainedModel]:
        """Yield the loaded policy as a node that computes in `precision` holds it. `model` is not for use meanwhile."""
        assert self._files, "a policy is loaded"
        copy = PolicyModel(self._device, dtype_of(precision))
        copy.load(self._files)
        yield copy.model

    def _update_in_place(self, tensors: PolicyWeights) -> bool:
        """Copy the weights into the model, or return False if transformers renames or reshapes them on loading."""
        targets = unique_tensors(self.model)
        if {name: t.shape for name, t in targets.items()} != {name: shape for name, (_, shape) in self._layout.items()}:
            return False
        model, self._model = self._model, None  # a failure half-way must not leave a mix of two policies
        for name, target in targets.items():
            copy_weight(target, tensors[name])
        self._model = model
        return True

    def _rebuild(self, skeleton: PreTrainedModel, tensors: dict[str, Tensor]) -> PreTrainedModel:
        disable_progress_bar()
        model, report = _from_pretrained(
            skeleton,
            None,
            state_dict=tensors,
            dtype=self._dtype,
            generation_config=GenerationConfig(),
            local_files_only=True,
        )
        if missing := report["missing_keys"]:
            raise ProtocolError(f"The policy lacks {min(missing)!r}, which its config calls for.")
        torch.nn.Module.to(model, self._device)
        use_onednn(model)
        return model.requires_grad_(False)


def exact_policy(arithmetic: Arithmetic, devices: str) -> PolicyModel:
    """Return a holder of policies whose logits are float32's, on the named device, or several with commas between."""
    return PolicyModel(pick_device(devices), torch.float32)


def _from_pretrained(
    skeleton: PreTrainedModel, source: str | None, **options: Any
) -> tuple[PreTrainedModel, dict[str, Any]]:
    return type(skeleton).from_pretrained(  # type: ignore[return-value]
        source, config=skeleton.config, output_loading_info=True, **options
    )


@torch.no_grad()
def _looks_ahead(model: PreTrainedModel) -> bool:
    """Return whether a token's logits depend on later tokens.

    Encoders such as BERT have a causal class too, and only their config decides how it attends.
    """
    one_TV, other_TV = model(torch.tensor([[1, 2, 3], [1, 2, 4]]), use_cache=False).logits[:, :2]
    return bool((one_TV - other_TV).abs().max() > 1e-3 * one_TV.std())

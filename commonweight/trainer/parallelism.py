"""How the trainer's model is laid out: whole on one device, or sharded over ranks by FSDP2.

Every rank gets the same calls with the same arguments, and takes its share of each step's micro-batches.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from commonweight.errors import UsageError
from commonweight.model.linear import use_onednn
from commonweight.model.loading import config_text, load_pretrained
from commonweight.model.shards import build_skeleton

T = TypeVar("T")
Adapt = Callable[[PreTrainedModel], None]


class SingleDevice:
    """The whole model on one device, as the only rank. `is_main` is true for the rank that writes files."""

    is_main = True

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def load(self, name: str, adapt: Adapt, dtype: torch.dtype) -> PreTrainedModel:
        """Load the model in float32, apply `adapt` to it, and place it for computing in `dtype`."""
        model = load_pretrained(name, torch.device("cpu"))
        adapt(model)
        nn.Module.to(model, self.device)
        return model

    def own_batches(self, batches: Sequence[T]) -> Sequence[T | None]:
        """Return this rank's share of a step's micro-batches."""
        return batches

    def sum_over_ranks(self, values: Tensor) -> Tensor:
        return values


class FullySharded(SingleDevice):
    """One rank of a model sharded by FSDP2. It needs the process group that torchrun sets up."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.is_main = dist.get_rank() == 0

    def load(self, name: str, adapt: Adapt, dtype: torch.dtype) -> PreTrainedModel:
        """Read the model on the main rank, and shard it a layer at a time, so that no device ever holds all of it."""
        model = self._load_on_main(name)
        adapt(model)
        mesh = init_device_mesh(self.device.type, (dist.get_world_size(),))
        mixed_precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        received: set[int] = set()
        for layer in [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]:
            self._broadcast_weights(layer, received)
            fully_shard(layer, mesh=mesh, mp_policy=mixed_precision)
        self._broadcast_weights(model, received)
        fully_shard(model, mesh=mesh, reshard_after_forward=False)  # the head is used after the forward pass
        for module in model.modules():
            if isinstance(module, FSDPModule):  # each token's loss is already divided by the whole batch's count
                module.set_gradient_divide_factor(1.0)
                module.set_force_sum_reduction_for_comms(True)
        use_onednn(model)
        return model

    def own_batches(self, batches: Sequence[T]) -> Sequence[T | None]:
        """Deal the micro-batches round robin, padded with None, since every rank must take part in each pass."""
        padded = [*batches, *[None] * (-len(batches) % dist.get_world_size())]
        return padded[dist.get_rank() :: dist.get_world_size()]

    def sum_over_ranks(self, values: Tensor) -> Tensor:
        dist.all_reduce(values)
        return values

    def _load_on_main(self, name: str) -> PreTrainedModel:
        """Return the model on the main rank, and its skeleton on the others. All ranks raise if it can't be loaded."""
        model, config_and_fault = None, ["", ""]
        if self.is_main:
            try:
                model = load_pretrained(name, torch.device("cpu"))
                config_and_fault[0] = config_text(model)
            except UsageError as error:
                config_and_fault[1] = str(error)
        dist.broadcast_object_list(config_and_fault, src=0)
        config, fault = config_and_fault
        if fault:
            raise UsageError(fault)
        return model or nn.Module.float(build_skeleton(config)).eval()

    def _broadcast_weights(self, module: nn.Module, received: set[int]) -> None:
        """Copy the main rank's tensors to every rank's device. They are swapped in place, so tied ones stay tied."""
        for tensor in chain(module.parameters(), module.buffers()):
            if isinstance(tensor, DTensor) or id(tensor) in received:
                continue
            values = (
                tensor.detach().to(self.device, copy=True)
                if self.is_main
                else torch.empty_like(tensor, device=self.device)
            )
            dist.broadcast(values, src=0)
            values = values.detach()  # the backend may still hold the one that it filled, which bars swapping that
            if isinstance(tensor, nn.Parameter):
                values = nn.Parameter(values, tensor.requires_grad)
            else:
                received.add(id(tensor))
            torch.utils.swap_tensors(tensor, values)

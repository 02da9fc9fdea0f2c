"""Where a trainer's model lives: whole on one device, or divided between ranks by FSDP2.

Every rank is given the same calls with the same arguments, and takes its share of each step's micro-batches.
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


class OneRank:
    is_first = True

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def load(self, name: str, adapt: Adapt, dtype: torch.dtype) -> PreTrainedModel:
        model = load_pretrained(name, torch.device("cpu"))
        adapt(model)
        nn.Module.to(model, self.device)
        return model

    def share_of(self, batches: Sequence[T]) -> Sequence[T | None]:
        return batches

    def total(self, values: Tensor) -> Tensor:
        return values


class Ranks(OneRank):
    """In a process that torchrun has started, once its process group is up."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.is_first = dist.get_rank() == 0

    def load(self, name: str, adapt: Adapt, dtype: torch.dtype) -> PreTrainedModel:
        """Only the first rank reads the model. It sends a layer at a time, so no device ever holds all of it."""
        model = self._own_or_skeleton(name)
        adapt(model)
        mesh = init_device_mesh(self.device.type, (dist.get_world_size(),))
        narrow = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        received: set[int] = set()
        for layer in [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]:
            self._receive(layer, received)
            fully_shard(layer, mesh=mesh, mp_policy=narrow)
        self._receive(model, received)
        fully_shard(model, mesh=mesh, reshard_after_forward=False)  # the head is used after the forward pass
        for module in model.modules():
            if isinstance(module, FSDPModule):  # each token's loss is already divided by the whole batch's count
                module.set_gradient_divide_factor(1.0)
                module.set_force_sum_reduction_for_comms(True)
        use_onednn(model)
        return model

    def share_of(self, batches: Sequence[T]) -> Sequence[T | None]:
        """As many for each rank, as each pass needs them all. None is a pass with nothing to learn from."""
        padded = [*batches, *[None] * (-len(batches) % dist.get_world_size())]
        return padded[dist.get_rank() :: dist.get_world_size()]

    def total(self, values: Tensor) -> Tensor:
        dist.all_reduce(values)
        return values

    def _own_or_skeleton(self, name: str) -> PreTrainedModel:
        model, config_and_fault = None, ["", ""]
        if self.is_first:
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

    def _receive(self, module: nn.Module, received: set[int]) -> None:
        """Tensors are swapped in place, which keeps tied ones tied."""
        for tensor in chain(module.parameters(), module.buffers()):
            if isinstance(tensor, DTensor) or id(tensor) in received:
                continue
            values = (
                tensor.detach().to(self.device, copy=True)
                if self.is_first
                else torch.empty_like(tensor, device=self.device)
            )
            dist.broadcast(values, src=0)
            values = values.detach()  # the backend may still hold the one that it filled, which bars swapping that
            if isinstance(tensor, nn.Parameter):
                values = nn.Parameter(values, tensor.requires_grad)
            else:
                received.add(id(tensor))
            torch.utils.swap_tensors(tensor, values)

"""One micro-batch's backward pass, in bounded memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from commonweight.rollout.scoring import Chunk, Scorer, States


def backpropagate(scorer: Scorer, states: States, loss_of: Callable[[Chunk], Tensor]) -> float:
    """Add the gradient of the chunks' summed loss to the model's, and return that loss.

    The graph is cut below the output head, so each chunk's logits are freed by its own backward pass, and the layers
    are still walked only once.
    """
    cut_RH = states.hidden_RH.detach().requires_grad_()
    total = cut_RH.new_zeros(())
    for chunk in scorer.chunks(states._replace(hidden_RH=cut_RH)):
        loss = loss_of(chunk)
        del chunk  # the backward pass has no need of the logits
        loss.backward()
        total += loss.detach()
    states.hidden_RH.backward(cut_RH.grad)
    return float(total)


@contextmanager
def recomputing_layers(model: nn.Module) -> Iterator[None]:
    """A forward pass in here keeps only each layer's input, and the backward pass computes the rest again.

    transformers' own switch for this works only in training mode, which would turn dropout on.
    """
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    for layer in layers:
        vars(layer)["forward"] = partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]

"""The teacher-forced pass that the verifier and the trainer share: logits at the sampled positions of passages.

Where the model allows it, passages are packed into one row as a prefix tree, so that whatever they share is computed
once, and nothing is padded. Otherwise each runs alone through the model's own forward pass. Either way the pass stops
short of the output head, which is then applied to a few rows at a time.

Shapes: N scored tokens, R distinct positions that predict them, T packed tokens, H hidden size, V vocabulary.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from commonweight.model.attention import PrefixTree, shared_length, take_over

_CPU_CHUNK_LOGITS = 2**24
_ACCELERATOR_CHUNK_LOGITS = 2**27


class ScoredSequence(NamedTuple):
    """`scored` indexes the tokens whose logits are wanted: at least one, ascending, and never the first token."""

    tokens: list[int]
    scored: Sequence[int]
    temperature: float = 1.0

    @classmethod
    def of_turn(cls, prompt: list[int], tokens: list[int], temperature: float = 1.0) -> "ScoredSequence":
        return cls(prompt + tokens, range(len(prompt), len(prompt) + len(tokens)), temperature)

    @property
    def context(self) -> list[int]:
        """The tokens that the model has to read."""
        return self.tokens[: self.scored[-1]]


class Batch(NamedTuple):
    """Passages of one temperature, their `indices` among all, and how many tokens the model reads for them."""

    passages: list[ScoredSequence]
    indices: list[int]
    size: int

    @property
    def temperature(self) -> float:
        return self.passages[0].temperature

    def singly(self) -> list["Batch"]:
        pairs = zip(self.passages, self.indices, strict=True)
        return [Batch([passage], [index], len(passage.context)) for passage, index in pairs]


class States(NamedTuple):
    """What the output head reads. Scored tokens are counted passage by passage, and `rows_N` finds each one's state."""

    hidden_RH: Tensor
    rows_N: Tensor
    tokens_N: Tensor


class Chunk(NamedTuple):
    """Float32 logits for some of a batch's scored tokens: those at `places_N`, each predicted by its row."""

    logits_RV: Tensor
    rows_N: Tensor
    tokens_N: Tensor
    places_N: Tensor

    def logprobs_RV(self, temperature: float = 1.0) -> Tensor:
        return (self.logits_RV if temperature == 1 else self.logits_RV / temperature).log_softmax(dim=-1)

    def pick(self, values_RV: Tensor) -> Tensor:
        """Each scored token's own value."""
        return values_RV[self.rows_N, self.tokens_N]


class Scorer:
    """Puts `model` in evaluation mode: with dropout, no two passes would agree. Gradients flow if they are enabled.

    Matrix products are computed in `dtype`, if that is narrower than the model's own.
    """

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype = torch.float32) -> None:
        self._model = model.eval()
        narrower = dtype.itemsize < model.dtype.itemsize
        self._precision = partial(torch.autocast, model.device.type, dtype) if narrower else nullcontext
        self._packable_length = _trained_length(model.config) if take_over(model) else 0
        self._head: nn.Module | None = model.get_output_embeddings()
        self._body_outputs: dict[nn.Module, object] = {}
        self.vocab_size, self._head_is_last = self._inspect_head()

    def batches(self, passages: Sequence[ScoredSequence], max_tokens: int) -> list[Batch]:
        """Put passages that begin alike together. Only a passage longer than `max_tokens` makes a larger batch."""
        contexts = [passage.context for passage in passages]
        batches: list[Batch] = []
        previous: list[int] = []
        for index in sorted(range(len(passages)), key=lambda i: (passages[i].temperature, contexts[i])):
            passage, context = passages[index], contexts[index]
            if passage.scored[0] < 1 or passage.scored[-1] >= len(passage.tokens):
                raise ValueError("a scored token must lie in its passage, after the first")
            shared = shared_length(previous, context)
            room = max_tokens if len(context) <= max_tokens else 2 * shared  # a long prompt is still worth sharing
            if (
                batches
                and batches[-1].temperature == passage.temperature
                and max(len(previous), len(context)) <= self._packable_length
                and (size := batches[-1].size + len(context) - shared) <= room
            ):
                last = batches.pop()
                batches.append(Batch([*last.passages, passage], [*last.indices, index], size))
            else:
                batches.append(Batch([passage], [index], len(context)))
            previous = context
        return batches

    def states(self, batch: Batch) -> States:
        tree = PrefixTree()
        sources, tokens = [], []
        for passage in batch.passages:
            path = tree.add(passage.context)
            sources += [path[index - 1] for index in passage.scored]
            tokens += [passage.tokens[index] for index in passage.scored]
        inputs = (
            tree.inputs(self._model.device) if self._packable_length else {"input_ids": self._tensor([tree.tokens])}
        )
        sources_R, rows_N = self._tensor(sources).unique(return_inverse=True)
        with self._precision():
            return States(self._run_to_head(inputs)[sources_R], rows_N, self._tensor(tokens))

    def chunks(self, states: States) -> Iterator[Chunk]:
        """Under autograd, call `backward` on each chunk before taking the next, or all of them stay in memory."""
        on_cpu = states.hidden_RH.device.type == "cpu"
        chunk_tokens = max(1, (_CPU_CHUNK_LOGITS if on_cpu else _ACCELERATOR_CHUNK_LOGITS) // self.vocab_size)
        order_N = states.rows_N.argsort(stable=True)
        for places_N in order_N.tensor_split(-(-len(order_N) // chunk_tokens)):
            rows_N = states.rows_N[places_N]
            first, last = int(rows_N[0]), int(rows_N[-1])
            hidden_RH = states.hidden_RH[first : last + 1]
            yield Chunk(self._logits(hidden_RH), rows_N - first, states.tokens_N[places_N], places_N)

    def _run_to_head(self, inputs: dict[str, Any]) -> Tensor:
        if self._head is None:
            logits_TV: Tensor = self._model(**inputs, use_cache=False).logits[0]
            return logits_TV
        caught: list[Tensor] = []

        def catch(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            caught.append(arguments[0][0])
            return arguments[0][:, :1]

        with self._head.register_forward_pre_hook(catch):
            self._model(**inputs, use_cache=False)
        return caught[0]

    def _logits(self, hidden_RH: Tensor) -> Tensor:
        with self._precision():
            logits_RV = hidden_RH if self._head is None else self._head(hidden_RH)
            return (logits_RV if self._head_is_last else self._run_from_head(logits_RV)).float()

    def _run_from_head(self, raw_RV: Tensor) -> Tensor:
        """Let the model cap, scale or trim logits in its own way, by swapping them into a pass over one token.

        Its body only repeats an old output, and its hooks are passed by, so that no rank is asked for its weights.
        """
        assert self._head is not None
        with ExitStack() as stack:
            stack.enter_context(self._head.register_forward_hook(lambda *_: raw_RV[None]))
            for body, output in self._body_outputs.items():
                vars(body)["forward"] = lambda *_, output=output, **__: output
                stack.callback(vars(body).pop, "forward")
            logits_RV: Tensor = self._model.forward(input_ids=self._tensor([[0, 0]]), use_cache=False).logits[0]
        return logits_RV

    @torch.no_grad()
    def _inspect_head(self) -> tuple[int, bool]:
        """The width of the logits, and whether the model leaves its head's output as it is."""
        outputs: list[Tensor] = []
        with ExitStack() as stack:
            head = self._head or nn.Identity()
            stack.enter_context(head.register_forward_hook(lambda _, __, output: outputs.append(output)))
            for body in {self._model.base_model, self._model.get_decoder()} - {self._model}:
                keep = body.register_forward_hook(lambda body, _, output: self._body_outputs.update({body: output}))
                stack.enter_context(keep)
            width: int = self._model(input_ids=self._tensor([[0, 0]]), use_cache=False).logits.shape[-1]
        if [output.shape[:-1] for output in outputs] != [(1, 2)]:
            self._head = None  # it can't be split off, so the logits themselves serve as states
            return width, True
        probe_RV = torch.linspace(-100, 100, outputs[0].shape[-1]).to(outputs[0])[None]
        return width, torch.equal(self._run_from_head(probe_RV.clone()).float(), probe_RV.float())

    def _tensor(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, device=self._model.device)


def _trained_length(config: PreTrainedConfig) -> int:
    """Some rotary schemes rescale a whole row once any position in it passes this."""
    rope = getattr(config, "rope_parameters", None) or {}
    original = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
    return int(original or config.max_position_embeddings)

"""The trainer process: float32 master weights, and the steps that change them.

A step happens whole or not at all, and no gradient outlives it. How a batch is cut into micro-batches changes only
rounding, because every token's loss is divided by the whole batch's count.
"""

import logging
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.optim import AdamW

from commonweight.errors import CommonweightError
from commonweight.rollout.devices import is_out_of_memory, pick_device
from commonweight.rollout.interface import PolicyFiles
from commonweight.rollout.models import PolicyModel, load_pretrained, write_policy
from commonweight.rollout.scoring import Batch, Chunk, Passage, Scorer
from commonweight.runtime.terminal import Progress
from commonweight.runtime.workers import raise_if_interrupted
from commonweight.trainer.backward import backpropagate, recomputing_layers
from commonweight.trainer.checkpoint import load_checkpoint, save_checkpoint
from commonweight.trainer.config import TrainConfig
from commonweight.trainer.interface import StepReport, Trace, TrainedEpisode
from commonweight.trainer.loss import entropy, grpo_losses

log = logging.getLogger(__name__)

_ChunkLoss = Callable[[Chunk], Tensor]  # summed over the chunk's tokens, and already divided by the batch's count


class Trainer:
    def __init__(self, model: str, config: TrainConfig, seed: int) -> None:
        if config.threads:
            torch.set_num_threads(config.threads)
        torch.manual_seed(seed % 2**64)
        self._config = config
        self._device = pick_device(config.device)
        self.model = load_pretrained(model, self._device)
        self._scorer = Scorer(self.model)
        self._reference: Scorer | None = None
        self._optimizer = self._new_optimizer(config.learning_rate)

    def warm_up(self, batches: list[list[Trace]], learning_rate: float) -> list[float]:
        """One supervised step for each batch, with an optimizer of its own. Returns each batch's loss for a token."""
        optimizer = self._new_optimizer(learning_rate)
        losses = []
        for number, traces in enumerate(batches, 1):
            losses.append(self._imitate(traces, optimizer))
            log.info("Warm-up step %d of %d: loss %.3f", number, len(batches), losses[-1])
        return losses

    def set_reference(self, policy: PolicyFiles) -> None:
        """Name the policy that `kl_weight` holds the model near."""
        reference = PolicyModel(self._device, torch.float32)
        reference.load(policy)
        self._reference = Scorer(reference.model)

    def step(self, episodes: list[TrainedEpisode]) -> StepReport:
        started = time.monotonic()
        config = self._config
        if config.kl_weight and self._reference is None:
            raise ValueError("kl_weight needs a reference policy")
        episodes = [episode for episode in episodes if any(turn.logprobs for turn in episode.turns)]
        passages = [_passage(episode) for episode in episodes]
        tokens = sum(len(passage.scored) for passage in passages)
        sums = torch.zeros(3, device=self._device)  # entropy, clipped tokens, KL

        def loss_for(batch: Batch) -> _ChunkLoss:
            turns = [turn for index in batch.indices for turn in episodes[index].turns]
            sampled_N = self._tensor([logprob for turn in turns for logprob in turn.logprobs])
            advantages_N = self._tensor([turn.advantage for turn in turns for _ in turn.logprobs])
            reference_N = self._reference_logprobs(batch)

            def loss_of(chunk: Chunk) -> Tensor:
                logprobs_RV = chunk.logprobs_RV(batch.temperature)
                entropy_N = entropy(logprobs_RV if config.entropy_weight else logprobs_RV.detach())[chunk.rows_N]
                losses = grpo_losses(
                    chunk.pick(logprobs_RV),
                    entropy_N,
                    sampled_N[chunk.places_N],
                    None if reference_N is None else reference_N[chunk.places_N],
                    advantages_N[chunk.places_N],
                    config,
                )
                sums.add_(torch.stack([entropy_N, losses.clipped_N.float(), losses.kl_N]).detach().sum(dim=1))
                return losses.loss_N.sum() / tokens

            return loss_of

        loss, grad_norm = self._descend("Training step", passages, loss_for, self._optimizer)
        mean_entropy, clipped_share, kl = (sums / tokens).tolist()
        return StepReport(loss, grad_norm, mean_entropy, clipped_share, kl, tokens, time.monotonic() - started)

    def write_policy(self, folder: Path) -> PolicyFiles:
        return write_policy(self.model, folder)

    def save(self, folder: Path) -> None:
        save_checkpoint(folder, self.model, self._optimizer)

    def restore(self, folder: Path) -> None:
        load_checkpoint(folder, self.model, self._optimizer)

    def _imitate(self, traces: list[Trace], optimizer: AdamW) -> float:
        passages = [_imitated(trace) for trace in traces if trace.completion]
        tokens = sum(len(passage.scored) for passage in passages)

        def loss_of(chunk: Chunk) -> Tensor:
            return -chunk.pick(chunk.logprobs_RV()).sum() / tokens

        return self._descend("Warm-up step", passages, lambda _: loss_of, optimizer)[0]

    def _descend(
        self, job: str, passages: list[Passage], loss_for: Callable[[Batch], _ChunkLoss], optimizer: AdamW
    ) -> tuple[float, float]:
        """Take one optimizer step. Returns the loss, and the gradient's norm before clipping."""
        if not passages:
            raise CommonweightError("The batch has no tokens to train on, so no step was taken.")
        batches = self._scorer.batches(passages, self._config.micro_batch_tokens)
        progress = Progress(job, sum(batch.size for batch in batches))
        loss = 0.0
        try:
            for batch in batches:
                raise_if_interrupted()
                loss += self._accumulate(batch, loss_for(batch))
                progress.advance(batch.size)
            weights = list(self.model.parameters())
            norm = get_total_norm([weight.grad for weight in weights if weight.grad is not None])
            if not (math.isfinite(loss) and norm.isfinite()):
                raise CommonweightError(
                    "The loss or its gradient is not finite, so the step was not taken and the weights are unchanged; "
                    "try a lower learning rate."
                )
            if norm > self._config.max_grad_norm:
                clip_grads_with_norm_(weights, self._config.max_grad_norm, norm)
            optimizer.step()
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise CommonweightError("The trainer ran out of memory; lower `train.micro_batch_tokens`.") from None
            raise
        finally:
            optimizer.zero_grad()
        return loss, float(norm)

    def _accumulate(self, batch: Batch, loss_of: _ChunkLoss) -> float:
        with recomputing_layers(self.model) if batch.size > self._config.micro_batch_tokens else nullcontext():
            states = self._scorer.states(batch)
        return backpropagate(self._scorer, states, loss_of)

    @torch.no_grad()
    def _reference_logprobs(self, batch: Batch) -> Tensor | None:
        if self._reference is None:
            return None
        states = self._reference.states(batch)
        logprobs_N = torch.empty(len(states.tokens_N), device=self._device)
        for chunk in self._reference.chunks(states):
            logprobs_N[chunk.places_N] = chunk.pick(chunk.logprobs_RV(batch.temperature))
        return logprobs_N

    def _new_optimizer(self, learning_rate: float) -> AdamW:
        return AdamW(self.model.parameters(), lr=learning_rate, weight_decay=0.0, fused=True)

    def _tensor(self, values: list[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self._device)


def _passage(episode: TrainedEpisode) -> Passage:
    scored = [turn.start + offset for turn in episode.turns for offset in range(len(turn.logprobs))]
    return Passage(episode.tokens, scored, episode.temperature)


def _imitated(trace: Trace) -> Passage:
    given = {offset for start, end in trace.given for offset in range(start, end)}
    scored = [len(trace.prompt) + offset for offset in range(len(trace.completion)) if offset not in given]
    return Passage(trace.prompt + trace.completion, scored, 1.0)

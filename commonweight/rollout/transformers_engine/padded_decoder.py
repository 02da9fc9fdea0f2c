"""The plain path, on transformers' own cache: turns that join together stay together, and leave one by one."""

import math

import torch
from torch import Tensor
from transformers import PreTrainedModel

from commonweight.model.decoding import Method, Sequences
from commonweight.rollout.transformers_engine.decoder import RunningTurn


class PaddedDecoder:
    def __init__(self, model: PreTrainedModel, method: Method, context_length: int | None) -> None:
        self._model = model
        self._method = method
        self._context_length = context_length or math.inf
        self._cohorts: list[_Cohort] = []

    def add(self, turns: list[RunningTurn]) -> None:
        turns = sorted(turns, key=lambda turn: turn.length)
        while turns:
            count = self._alike(turns)
            self._cohorts.append(_Cohort(self._model, self._method, turns[:count]))
            turns = turns[count:]

    def remove(self, turn: RunningTurn) -> None:
        for cohort in self._cohorts:
            cohort.rows.pop(turn, None)
        self._cohorts = [cohort for cohort in self._cohorts if cohort.rows]

    def next_logits(self) -> tuple[list[RunningTurn], Tensor]:
        logits_NV = torch.cat([cohort.next_logits() for cohort in self._cohorts])
        return [turn for cohort in self._cohorts for turn in cohort.rows], logits_NV

    def _alike(self, turns: list[RunningTurn]) -> int:
        """How many of the shortest turns can be padded to one length, within the model's context."""
        # One long prompt must not make every row pay for its length.
        widest = 2 * turns[0].length + 128 if self._method is Method.PADDED else turns[0].length
        most_to_go = 0
        for count, turn in enumerate(turns):
            most_to_go = max(most_to_go, turn.request.max_tokens - len(turn.tokens))
            if turn.length > widest or turn.length + most_to_go > self._context_length:
                return count
        return len(turns)


class _Cohort:
    """Turns with equal prompts share a row until their first token."""

    def __init__(self, model: PreTrainedModel, method: Method, turns: list[RunningTurn]) -> None:
        contexts: dict[tuple[int, ...], int] = {}
        self.rows = {turn: contexts.setdefault(tuple(turn.context), len(contexts)) for turn in turns}
        max_length = max(map(len, contexts)) + max(turn.request.max_tokens for turn in turns)
        self._sequences = Sequences(model, method, [list(context) for context in contexts], max_length)
        self._has_begun = False

    def next_logits(self) -> Tensor:
        if not self._has_begun:
            self._has_begun = True
            return self._sequences.next_logits()[list(self.rows.values())]
        turns = self._close_ranks()
        self._sequences.extend([self.rows[turn] for turn in turns], [turn.last_token for turn in turns])
        self.rows = {turn: row for row, turn in enumerate(turns)}
        return self._sequences.next_logits()

    def _close_ranks(self) -> list[RunningTurn]:
        """Each turn keeps its row if it can, and the others fill the gaps, so that most of the cache need not move."""
        keepers = {row: turn for turn, row in self.rows.items() if row < len(self.rows)}
        fillers = (turn for turn, row in self.rows.items() if keepers.get(row) is not turn)
        return [keepers.get(row) or next(fillers) for row in range(len(self.rows))]

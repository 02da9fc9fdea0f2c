"""Thinking budgets: how one is put to the model, how a thought is measured, and what a miss costs."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from commonweight.environments.budget_config import BudgetConfig

_INSTRUCTIONS = {"target": "Think for {budget} tokens.", "max": "Think for at most {budget} tokens."}


@dataclass(frozen=True)
class Reply:
    text: str
    thinking_tokens: int
    answer: str


def wording(config: BudgetConfig, budget: int | None) -> tuple[str, str]:
    """What ends the user's message, and what begins the answer."""
    if budget is None:
        return "", "" if "{budget}" in config.prefill else config.prefill
    instruction = _INSTRUCTIONS[config.mode] if config.instruction is None else config.instruction
    return instruction.replace("{budget}", str(budget)), config.prefill.replace("{budget}", str(budget))


def read_reply(
    config: BudgetConfig, tokens: Sequence[int], decode: Callable[[Sequence[int]], str], opened: bool
) -> Reply:
    """Split sampled tokens into thought and answer. `opened` says that the prompt already began a thought."""
    text = decode(tokens)
    if config.think_end not in text:
        unfinished = opened or config.think_start in text
        return Reply(text, len(tokens), "" if unfinished else text.strip())
    # The marker may be spelled by any tokens, so it is found in text; the ids themselves are never re-encoded.
    end = bisect_left(range(len(tokens)), True, key=lambda length: config.think_end in decode(tokens[:length]))
    start = next(index for index in reversed(range(end)) if config.think_end in decode(tokens[index:end]))
    answer = text.rpartition(config.think_end)[2].partition(config.think_start)[0]
    return Reply(text, start, answer.strip())


def miss(config: BudgetConfig, budget: int, thinking_tokens: int) -> int:
    over = thinking_tokens - budget
    return abs(over) if config.mode == "target" else max(over, 0)


def cost(config: BudgetConfig, budget: int | None, reply: Reply) -> float:
    """Below `weight` for any answer, so that right beats wrong at every length and giving up never wins."""
    if budget is None:
        return 0.0
    missed = miss(config, budget, reply.thinking_tokens)
    if config.alpha is not None:
        return config.alpha * missed + (0 if reply.answer else config.weight)
    return config.weight * missed / (missed + max(budget, 1)) if reply.answer else config.weight

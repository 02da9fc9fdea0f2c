"""The `[[environment]]`, `[budget]` and `[sampling]` sections of run.toml."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

from commonweight.protocol.limits import MAX_LEASE_TURNS, MAX_TURN_TOKENS

_Name = Annotated[str, Meta(min_length=1)]


class EnvironmentConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    kind: Annotated[Literal["math"], Meta(description="How answers are graded.")]
    data: Annotated[Path, Meta(description="JSON lines of problems to train on.")]
    eval_data: Annotated[Path | None, Meta(description="Held-out problems; without them nothing is evaluated.")] = None
    eval_rows: Annotated[int, Meta(ge=1, description="How many of the first held-out rows are evaluated.")] = 64
    reward: Annotated[str | None, Meta(description='Your own reward, as "file.py:function".')] = None
    system: Annotated[str | None, Meta(description="A system message for rows that have none.")] = None
    prompt_column: Annotated[_Name | None, Meta(description="The prompt's column, if not a usual one.")] = None
    answer_column: Annotated[_Name | None, Meta(description="The answer's column, if not a usual one.")] = None


class BudgetConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    mode: Annotated[
        Literal["target", "max", "off"], Meta(description="Think for the budget, or for at most the budget.")
    ] = "target"
    tokens: Annotated[
        list[Annotated[int, Meta(ge=0, le=MAX_TURN_TOKENS)]], Meta(description="The budgets; each task draws one.")
    ] = []
    weight: Annotated[float, Meta(ge=0, le=1, description="The most that a miss can cost.")] = 0.5
    alpha: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        Meta(description="An unbounded cost for each token missed, in place of the bounded one."),
    ] = None
    instruction: Annotated[
        str | None, Meta(description="Ends the user's message; `{budget}` stands for the number.")
    ] = None
    prefill: Annotated[str, Meta(description="Begins the model's answer; `{budget}` stands for the number.")] = ""
    think_start: Annotated[_Name, Meta(description="The text that opens a thought.")] = "<think>"
    think_end: Annotated[_Name, Meta(description="The text that ends a thought.")] = "</think>"

    def __post_init__(self) -> None:
        if self.mode == "off":
            return
        if not self.tokens:
            raise ValueError('`tokens` must list a budget, unless `mode` is "off"')
        if self.instruction is not None and "{budget}" not in self.instruction + self.prefill:
            raise ValueError("`instruction` or `prefill` must contain {budget}, or the model can't know its budget")

    @property
    def budgets(self) -> list[int | None]:
        return [None] if self.mode == "off" else [*sorted(set(self.tokens))]


class SamplingConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    group_size: Annotated[int, Meta(ge=2, le=MAX_LEASE_TURNS, description="Episodes compared for each task.")] = 8
    temperature: Annotated[float, Meta(ge=0.01, le=100, description="For training and evaluation alike.")] = 1.0
    max_tokens: Annotated[int, Meta(ge=1, lt=MAX_TURN_TOKENS, description="The most tokens in a turn.")] = 512

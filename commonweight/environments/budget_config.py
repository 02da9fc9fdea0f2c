"""The `[budget]` section of run.toml."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from commonweight.protocol.limits import MAX_TURN_TOKENS

_Name = Annotated[str, Meta(min_length=1)]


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

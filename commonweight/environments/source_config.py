"""The keys of an `[[environment]]` that say where problems come from, and how answers are graded."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

_Name = Annotated[str, Meta(min_length=1)]


class SourceConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    kind: Annotated[Literal["math"], Meta(description="How answers are graded.")]
    data: Annotated[Path, Meta(description="JSON lines of problems to train on.")]
    eval_data: Annotated[Path | None, Meta(description="Held-out problems; without them nothing is evaluated.")] = None
    eval_rows: Annotated[int, Meta(ge=1, description="How many of the first held-out rows are evaluated.")] = 64
    reward: Annotated[str | None, Meta(description='Your own reward, as "file.py:function".')] = None
    system: Annotated[str | None, Meta(description="A system message for rows that have none.")] = None
    prompt_column: Annotated[_Name | None, Meta(description="The prompt's column, if not a usual one.")] = None
    answer_column: Annotated[_Name | None, Meta(description="The answer's column, if not a usual one.")] = None
    weight: Annotated[float, Meta(gt=0, le=1e6, description="Its share of the tasks, beside the others'.")] = 1.0

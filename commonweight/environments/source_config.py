"""The keys of an `[[environment]]` that say where problems come from, and how answers are graded."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

GENERATED_KIND = "reasoning-gym"
ONE_TURN_KINDS = ("math", "choice", "exact", "judge", GENERATED_KIND)

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+", re.ASCII)
_FILE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".gz", ".xlsx", ".xls")
_Name = Annotated[str, Meta(min_length=1)]
_Weight = Annotated[float, Meta(ge=-1e3, le=1e3, description="What it is multiplied by; the kind's own reward has 1.")]
_PartName = Annotated[
    Annotated[str, Meta(pattern=r"^\w[\w.-]{0,39}$")] | None, Meta(description="What it is logged as.")
]


class FormatConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    weight: _Weight = 0.1
    thinking: Annotated[bool, Meta(description="Whether a closed thought must come before the answer.")] = True
    pattern: Annotated[_Name | None, Meta(description="A regular expression that the answer must contain.")] = None

    def __post_init__(self) -> None:
        try:
            re.compile(self.pattern or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"`pattern` is not a regular expression ({error})") from None


class FunctionConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    reward: Annotated[_Name, Meta(description='A reward beside the kind\'s own, as "file.py:function".')]
    name: _PartName = None
    weight: _Weight = 1.0


class JudgeConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: Annotated[_Name, Meta(description="A Hugging Face id or a folder; with `url`, the server's name for it.")]
    rubric: Annotated[str, Meta(description="What a good answer is. A trained reward model takes none.")] = ""
    name: _PartName = None
    weight: _Weight = 1.0
    show_answer: Annotated[bool, Meta(description="Whether the judge is given the row's gold answer.")] = False
    scope: Annotated[Literal["episode", "turn"], Meta(description="What one verdict covers.")] = "episode"
    url: Annotated[_Name | None, Meta(description="An OpenAI-compatible server, up to and including /v1.")] = None
    api_key_variable: Annotated[_Name | None, Meta(description="The environment variable that holds its key.")] = None
    max_tokens: Annotated[int, Meta(ge=1, le=1 << 17, description="The most that it may write for a verdict.")] = 512
    timeout_s: Annotated[float, Meta(gt=0, le=86_400, description="The time allowed for one try.")] = 120.0
    retries: Annotated[int, Meta(ge=0, le=100, description="Further tries after a server fails.")] = 4
    concurrency: Annotated[int, Meta(ge=1, le=1024, description="The most verdicts asked for at once.")] = 8
    device: Annotated[_Name, Meta(description="Where a local judge runs: auto, cpu, cuda, cuda:1, mps.")] = "auto"
    logit_scale: Annotated[float, Meta(gt=0, le=1e6, description="Divides a reward model's output.")] = 1.0

    def __post_init__(self) -> None:
        if self.url and not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", self.url):
            raise ValueError("`url` must be like http://127.0.0.1:8000/v1, and a key belongs in `api_key_variable`")
        if self.url and not self.rubric.strip():
            raise ValueError("`rubric` must say what a good answer is")
        if self.api_key_variable and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.api_key_variable):
            raise ValueError("`api_key_variable` must be a variable's name, like JUDGE_API_KEY, and not the key")


class SourceConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    kind: Annotated[_Name, Meta(description="How problems are posed and answers graded.")]
    data: Annotated[_Name | None, Meta(description="Problems: a file, a Hugging Face id or a generated task.")] = None
    eval_data: Annotated[_Name | None, Meta(description="Held-out problems; without them nothing is evaluated.")] = None
    eval_rows: Annotated[int, Meta(ge=1, description="How many of the first held-out rows are evaluated.")] = 64
    subset: Annotated[_Name | None, Meta(description="The configuration of a Hugging Face data set.")] = None
    split: Annotated[_Name, Meta(description="The split of a Hugging Face data set in `data`.")] = "train"
    eval_split: Annotated[_Name, Meta(description="The split of a Hugging Face data set in `eval_data`.")] = "test"
    generator: Annotated[dict[str, Any], Meta(description="A reasoning-gym task's settings, such as `size`.")] = {}
    system: Annotated[str | None, Meta(description="A system message for rows that have none.")] = None
    prompt_column: Annotated[_Name | None, Meta(description="The prompt's column, if not a usual one.")] = None
    answer_column: Annotated[_Name | None, Meta(description="The answer's column, if not a usual one.")] = None
    choices_column: Annotated[_Name | None, Meta(description="The options' column, if not a usual one.")] = None
    first_choice: Annotated[
        Literal[0, 1] | None, Meta(description="The first option's number, where answers are numbers of options.")
    ] = None
    decimal_mark: Annotated[Literal[".", ","] | None, Meta(description="That of the answers in a table.")] = None
    weight: Annotated[float, Meta(gt=0, le=1e6, description="Its share of the tasks, beside the others'.")] = 1.0
    reward: Annotated[str | None, Meta(description='In place of the kind\'s own reward, as "file.py:function".')] = None
    reward_workers: Annotated[int, Meta(ge=1, le=256, description="The most processes for each reward.")] = 4
    reward_timeout_s: Annotated[float, Meta(gt=0, le=86_400, description="For one call of your function.")] = 60.0
    format: FormatConfig | None = None
    function: list[FunctionConfig] = []
    judge: list[JudgeConfig] = []

    @property
    def has_numeric_answers(self) -> bool:
        """Whether 1.10 and 1.1 are one answer."""
        return self.kind == "math"

    def located(self, locate: Callable[[str], Path]) -> Self:
        """With every file named by its full path. `locate` resolves one path."""

        def folder_or_id(name: str) -> str:
            return os.fspath(locate(name)) if locate(name).is_dir() else name

        def source(name: str | None) -> str | None:
            if name is None or (self.kind == GENERATED_KIND and name.isidentifier()):
                return name
            return name if is_hub_id(name) and not locate(name).exists() else os.fspath(locate(name))

        return replace(
            self,
            data=source(self.data),
            eval_data=source(self.eval_data),
            reward=self.reward and os.fspath(locate(self.reward)),
            function=[replace(each, reward=os.fspath(locate(each.reward))) for each in self.function],
            judge=[each if each.url else replace(each, model=folder_or_id(each.model)) for each in self.judge],
        )


def is_hub_id(name: str) -> bool:
    """Whether it could be one, like openai/gsm8k. A mistyped data/train.jsonl is not looked for on the hub."""
    return bool(_HUB_ID.fullmatch(name)) and not name.lower().endswith(_FILE_SUFFIXES)

"""What `eval` found, as a table and as a picture."""

import logging
from collections import defaultdict
from pathlib import Path

from commonweight.cli.output import print_table
from commonweight.coordinator.config import RunConfig
from commonweight.errors import UsageError, missing_extra
from commonweight.ledger.records import Estimate, Scores
from commonweight.runtime.files import writing_to

_PICTURES = (".png", ".svg", ".pdf")

log = logging.getLogger(__name__)


class Result(Scores, frozen=True):
    """For one environment, counted from 1, and one budget."""

    environment: int
    forced: bool
    pass_at: dict[int, Estimate]
    cut_off: Estimate


def print_results(results: list[Result]) -> None:
    k = max(results[0].pass_at)
    columns = {
        "environment": [str(each.environment) for each in results],
        "forcing": ["on" if each.forced else "off" for each in results],
        "budget": ["none" if each.budget is None else str(each.budget) for each in results],
        "samples": [str(each.samples) for each in results],
        "accuracy": [_figure(each.accuracy, 2) for each in results],
        f"pass@{k}": [_figure(each.pass_at[k], 2) for each in results],
        "thinking tokens": [_figure(each.thinking_tokens, 1) for each in results],
        "miss": [_figure(each.budget_error, 1) for each in results],
        "cut off": [f"{each.cut_off.mean:.0%}" for each in results],
    }
    if len(set(columns["environment"])) == 1:
        del columns["environment"]
    print_table([list(columns), *zip(*columns.values(), strict=True)])
    print("± is one standard error, over rows.")


def check_can_plot(file: Path, config: RunConfig) -> None:
    if config.budget.mode == "off":
        raise UsageError("--plot draws accuracy against budget; give the config a [budget].")
    if file.suffix.lower() not in _PICTURES or not file.parent.is_dir():
        raise UsageError(f"Can't draw to {file}; name a {', '.join(_PICTURES)} file in a folder that exists.")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise missing_extra("--plot", "plot") from None


def plot(results: list[Result], model: str, file: Path) -> None:
    from matplotlib.figure import Figure

    lines, several = defaultdict(list), len({result.environment for result in results}) > 1
    for result in (each for each in results if each.budget is not None):
        label = "with forcing" if result.forced else "without forcing"
        lines[f"environment {result.environment}, {label}" if several else label].append(result)
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"{model} (bars are one standard error)", parse_math=False)
    accuracy, thinking = figure.subplots(1, 2)
    for axes, measure in ((accuracy, "accuracy"), (thinking, "thinking_tokens")):
        for label, line in lines.items():
            estimates: list[Estimate] = [getattr(result, measure) for result in line]
            means, errors = [e.mean for e in estimates], [e.standard_error or 0 for e in estimates]
            axes.errorbar([result.budget for result in line], means, errors, marker="o", capsize=3, label=label)
        axes.set(xlabel="budget, in tokens", ylabel=measure.replace("_", " "))
    thinking.axline((0, 0), slope=1, color="grey", linestyle=":", label="the budget")
    thinking.legend()
    with writing_to(file.parent):
        figure.savefig(file, dpi=150)
    log.info("Drew %s", file)


def _figure(estimate: Estimate | None, digits: int) -> str:
    if estimate is None:
        return "-"
    error = "" if estimate.standard_error is None else f" ± {estimate.standard_error:.{digits}f}"
    return f"{estimate.mean:.{digits}f}{error}"

"""`/metrics`. Nodes are counted and never named, as strangers could then make any number of series."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from commonweight.dashboard.history import Lineage
from commonweight.dashboard.overview import Overview


def exposition(overview: Overview, lineage: Lineage) -> bytes:
    return generate_latest(_Run(overview, lineage))


@dataclass(frozen=True)
class _Run(Collector):
    overview: Overview
    lineage: Lineage

    def collect(self) -> Iterator[Metric]:
        run = self.overview
        yield _gauges("state", "1 for the state that the run is in.", "state", {run.state: 1})
        yield _gauge("step", "Steps taken.", run.step)
        yield _gauge("planned_steps", "Steps in the whole run.", run.steps)
        yield _gauge("nodes_present", "Nodes that the coordinator hears from.", run.present)
        yield _gauge("tokens_per_second", "The speeds of the nodes present, summed.", run.tokens_per_second)
        yield _gauges("busy_ratio", "The share of the last steps' time that each part worked.", "part", run.busy)
        if run.discarded_share is not None:
            yield _gauge("discarded_ratio", "The share of the last steps' tokens lost to cuts.", run.discarded_share)
        yield _gauges("nodes", "Nodes ever seen, by standing.", "standing", run.standings)
        yield CounterMetricFamily("commonweight_credit_tokens", "Tokens of accepted work.", run.credit)
        leases = CounterMetricFamily("commonweight_leases", "Leases that have ended, by outcome.", labels=["outcome"])
        for outcome, count in run.outcomes.items():
            leases.add_metric([outcome], count)
        yield leases
        if step := self.lineage.last("train"):
            yield _gauge("last_step_timestamp_seconds", "When the last step was taken.", step.time)
            yield _gauges("train", "The last step's metrics.", "metric", step.metrics)
        if evaluation := self.lineage.last("held_out"):
            yield _gauges(
                "held_out", "The last held-out scores.", "metric", evaluation.metrics | {"step": evaluation.step}
            )


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"commonweight_{name}", meaning, value)


def _gauges(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"commonweight_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family

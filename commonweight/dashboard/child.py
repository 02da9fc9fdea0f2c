"""Runs the dashboard beside a coordinator, in a process of its own, so that no visitor can slow the run's loop."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from commonweight.coordinator.dashboard_config import DashboardConfig, MetricsConfig
from commonweight.errors import WorkerError
from commonweight.runtime.workers import Worker

_LAST_METRICS_S = 60.0

log = logging.getLogger(__name__)


@asynccontextmanager
async def dashboard(
    folder: Path, config: DashboardConfig, metrics: MetricsConfig
) -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """Entering checks the settings. Call what it yields once the run has launched. Leaving writes the last metrics."""

    async def serve() -> None:
        log.info("The dashboard is at %s", await worker.call("start", returns=str))

    async with Worker("dashboard", "commonweight.dashboard.server:Server", folder, config, metrics) as worker:
        try:
            yield serve
        finally:
            try:
                await asyncio.wait_for(worker.call("stop"), _LAST_METRICS_S)
            except (WorkerError, TimeoutError):
                log.warning("The dashboard did not end cleanly, so the last metrics may be missing until a resume.")

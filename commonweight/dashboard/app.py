"""The routes. All are read-only, and none names a file of the run or an object of the ledger by a visitor's word: an
episode is found among the groups, and a proof among the results. So no request can reach a key or a private record."""

import gzip
import sqlite3
import threading
import time
from collections.abc import Callable
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from commonweight.dashboard.browsing import EpisodeFilter, LeaseFilter, list_episodes, list_leases
from commonweight.dashboard.curves import curves
from commonweight.dashboard.history import History
from commonweight.dashboard.overview import take_snapshot
from commonweight.dashboard.prometheus import exposition
from commonweight.dashboard.text import decoder
from commonweight.dashboard.transcripts import EpisodeName, ResultName, episode_page, result_page
from commonweight.errors import CommonweightError
from commonweight.ledger.reader import LedgerReader, read_ledger

# Plotly writes styles into the page. It needs no script of that kind, and nothing may come from another host.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
HEADERS = [
    ("Content-Security-Policy", _POLICY),
    ("X-Content-Type-Options", "nosniff"),
    ("Referrer-Policy", "no-referrer"),
    ("Cache-Control", "no-cache"),
]

_FRESH_S = 1.0
_QUERIES_AT_ONCE = 2  # more would only share one interpreter, and hold more results in memory

T = TypeVar("T")


def make_app(folder: Path, history: History, hosts: list[str]) -> ASGIApp:
    snapshot = _Shared(lambda: take_snapshot(folder))
    turnstile = threading.Semaphore(_QUERIES_AT_ONCE)

    def query(path: str, kind: type[T], answer: Callable[[LedgerReader, T], object]) -> Route:
        def endpoint(request: Request) -> Response:
            try:
                asked = msgspec.convert(dict(request.query_params), kind, strict=False)
                with turnstile, read_ledger(folder) as ledger:
                    found = answer(ledger, asked)
            except msgspec.ValidationError as error:
                return PlainTextResponse(f"This address asks for something that can't be: {error}.", 400)
            return PlainTextResponse("The run has no such thing.", 404) if found is None else _json(found)

        return Route(path, endpoint)

    def metrics(_: Request) -> Response:
        return Response(exposition(snapshot().overview, history.read()), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    charts = _Shared(lambda: msgspec.Raw(msgspec.json.encode(curves(history.read()))))
    return Starlette(
        routes=[
            Route("/api/overview", lambda _: _json(snapshot().overview)),
            Route("/api/nodes", lambda _: _json(snapshot().nodes)),
            Route("/api/curves", lambda _: _json(charts())),
            query("/api/leases", LeaseFilter, list_leases),
            query(
                "/api/episodes", EpisodeFilter, lambda ledger, wanted: list_episodes(ledger, decoder(folder), wanted)
            ),
            query("/api/episode", EpisodeName, lambda ledger, name: episode_page(ledger, decoder(folder), name)),
            query("/api/result", ResultName, lambda ledger, name: result_page(ledger, decoder(folder), name)),
            Route("/metrics", metrics),
            Route("/plotly.min.js", _plotly),
            Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True)),
        ],
        middleware=[
            Middleware(TrustedHostMiddleware, allowed_hosts=hosts, www_redirect=False),
            Middleware(GZipMiddleware, compresslevel=1),
        ],
        exception_handlers={CommonweightError: _unreadable, sqlite3.DatabaseError: _unreadable},
    )


class _Shared(Generic[T]):
    """What every open page keeps asking for is computed once a second at most, however many there are."""

    def __init__(self, compute: Callable[[], T]) -> None:
        self._compute = compute
        self._lock = threading.Lock()
        self._kept: tuple[T, float] | None = None

    def __call__(self) -> T:
        with self._lock:
            if self._kept is None or time.monotonic() > self._kept[1]:
                self._kept = self._compute(), time.monotonic() + _FRESH_S
            return self._kept[0]


def _json(document: object) -> Response:
    return Response(msgspec.json.encode(document), media_type="application/json")


def _unreadable(_: Request, error: Exception) -> Response:
    # The error's own words may name a path of the operator's.
    return PlainTextResponse("The run's folder can't be read; `commonweight audit` says why.", 503)


def _plotly(request: Request) -> Response:
    version, plain, packed = _plotly_script()
    if request.headers.get("if-none-match") == version:
        return Response(status_code=304)
    headers = {"ETag": version, "Vary": "Accept-Encoding"}
    if "gzip" in request.headers.get("accept-encoding", ""):
        return Response(packed, headers=headers | {"Content-Encoding": "gzip"}, media_type="text/javascript")
    return Response(plain, headers=headers, media_type="text/javascript")


@cache
def _plotly_script() -> tuple[str, bytes, bytes]:
    plotly = distribution("plotly")
    script = Path(str(plotly.locate_file("plotly/package_data/plotly.min.js"))).read_bytes()
    return f'W/"{plotly.version}"', script, gzip.compress(script, compresslevel=3)

"""`POST /inference/v1/generate`, the token-in, token-out endpoint that the library's training client speaks."""

import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from aiohttp import web

from commonweight.environments.verifiers_bridge.messages import Sampled

_MAX_REQUEST_BYTES = 32 << 20  # some four million ids
_SET_BY_THE_CLIENT = {"stop_token_ids", "logprobs", "skip_special_tokens", "routed_experts_prompt_start"}

log = logging.getLogger(__name__)


class _Request(msgspec.Struct):
    token_ids: list[int]
    sampling_params: dict[str, Any] = {}


class Endpoint:
    """Serves turns on loopback. `sessions` maps the id of each live trace to a function that samples its next turn."""

    def __init__(self) -> None:
        self.secret = secrets.token_urlsafe(32)
        self.sessions: dict[str, Callable[[list[int]], Awaitable[Sampled]]] = {}
        self._ignored: set[str] = set()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        """Serve for the length of the block, and give the base URL."""
        application = web.Application(client_max_size=_MAX_REQUEST_BYTES)
        application.router.add_post("/inference/v1/generate", self._generate)
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        finally:
            await runner.cleanup()

    async def _generate(self, request: web.Request) -> web.Response:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not secrets.compare_digest(given, f"Bearer {self.secret}".encode()):
            return _refusal(401, "The secret is wrong.")
        sample = self.sessions.get(request.headers.get("X-Session-ID", ""))
        if sample is None:
            return _refusal(404, "X-Session-ID names no episode in play.")
        try:
            wanted = msgspec.json.decode(await request.read(), type=_Request)
        except (msgspec.DecodeError, RecursionError) as error:
            return _refusal(400, f"The request is malformed ({error}).")
        for name in sorted(wanted.sampling_params.keys() - _SET_BY_THE_CLIENT - self._ignored):
            self._ignored.add(name)
            log.warning("Ignoring the environment's own %r: only [sampling] decides how a run samples.", name)
        sampled = await sample(wanted.token_ids)
        if not sampled.tokens:
            return _refusal(400, "The prompt is too long.")  # words that the library's harnesses look for
        # The client insists on log-probabilities, but only the library's own trainer reads them.
        logprobs = [{"token": f"token_id:{token}", "logprob": 0.0} for token in sampled.tokens]
        reason = "stop" if sampled.stopped else "length"
        choice = {"token_ids": sampled.tokens, "finish_reason": reason, "logprobs": {"content": logprobs}}
        return web.json_response({"choices": [choice]})


def _refusal(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message}}, status=status)

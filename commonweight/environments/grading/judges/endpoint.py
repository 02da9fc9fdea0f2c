"""A judge behind any server that speaks OpenAI's chat completions."""

import asyncio
import os
import random
import time
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any, Self

import httpx
import msgspec
from msgspec import Struct

from commonweight.environments.grading.judges.judge import REMINDER, Judge, question, read_verdict
from commonweight.environments.grading.reward import Attempt
from commonweight.environments.rows import Message
from commonweight.environments.source_config import JudgeConfig
from commonweight.errors import RewardError, UsageError

MAX_RESPONSE_BYTES = 4_000_000
MAX_RETRY_AFTER_S = 600.0

_FIRST_BACKOFF_S, _MAX_BACKOFF_S = 1.0, 30.0
_PASSING_STATUSES = {408, 409, 425, 429, 500, 502, 503, 504, 529}


class _Message(Struct):
    content: str | None = None


class _Choice(Struct):
    message: _Message
    finish_reason: str | None = None


class _Completion(Struct):
    choices: list[_Choice]


class _PassingError(RewardError):
    """Another try may succeed."""


class EndpointJudge(Judge):
    def __init__(self, config: JudgeConfig) -> None:
        super().__init__(config)
        assert config.url
        self._url = config.url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._settings: dict[str, Any] = {"model": config.model, "max_tokens": config.max_tokens, "temperature": 0}
        self._slots = asyncio.Semaphore(config.concurrency)
        self._quiet_until = 0.0  # a server that asks one request to wait means all of them

    async def __aenter__(self) -> Self:
        variable = self._config.api_key_variable
        self._key = os.environ.get(variable, "").strip() if variable else ""
        if variable and not (self._key and self._key.isascii() and self._key.isprintable()):
            raise UsageError(f"The environment variable {variable} holds no key; set it to the judge's API key.")
        try:
            httpx.URL(self._url)
        except httpx.InvalidURL as error:
            raise UsageError(f"The judge's `url` can't be used ({error}); mend it.") from None
        headers = {"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        self._client = httpx.AsyncClient(headers=headers, timeout=None, limits=httpx.Limits(max_connections=None))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.aclose()

    async def _judge(self, attempt: Attempt) -> float:
        messages = question(self._config, attempt)
        async with self._slots:
            for _ in range(2):  # one that forgets the last line is reminded once
                choice = await self._complete(messages)
                text, cut_off = choice.message.content or "", choice.finish_reason == "length"
                if not cut_off and (verdict := read_verdict(text)) is not None:
                    return verdict
                messages += [{"role": "assistant", "content": text}, {"role": "user", "content": REMINDER}]
        mend = "raise its `max_tokens`" if cut_off else "use a model that follows instructions"
        raise RewardError(f"Its reply ends in {text[-80:]!r}, not in a score from 1 to 5; {mend}.")

    async def _complete(self, messages: list[Message]) -> _Choice:
        failures = 0
        while True:
            while (wait_s := self._quiet_until - time.monotonic()) > 0:
                await asyncio.sleep(wait_s)
            try:
                if choice := await self._try(messages):
                    return choice
            except _PassingError as error:
                if failures == self._config.retries:
                    raise RewardError(f"{error} (try {failures + 1} of {failures + 1}); check the server.") from None
                if self._quiet_until <= time.monotonic():
                    await asyncio.sleep(min(_FIRST_BACKOFF_S * 2**failures, _MAX_BACKOFF_S) * random.uniform(0.5, 1))
                failures += 1

    async def _try(self, messages: list[Message]) -> _Choice | None:
        """None if the request must be sent again in another dialect."""
        settings = dict(self._settings)
        response, body = await self._post(settings | {"messages": messages})
        if response.is_success:
            with suppress(msgspec.DecodeError, UnicodeError, RecursionError, IndexError):
                return msgspec.json.decode(body, type=_Completion).choices[0]
        text = body.decode(errors="replace")
        if response.status_code == 400 and self._adapt(settings, text):
            return None
        shown = " ".join((text.replace(self._key, "[key]") if self._key else text).split())[:200]
        cause = f"{self._url} answered {response.status_code} with {shown!r}"
        if response.status_code not in _PASSING_STATUSES:
            raise RewardError(f"{cause}; check its `url`, `model` and `api_key_variable`.")
        if (wait_s := _retry_after_s(response.headers)) > MAX_RETRY_AFTER_S:
            raise RewardError(f"{cause}, and asks for a wait of {wait_s:.0f} s; check your quota.")
        self._quiet_until = max(self._quiet_until, time.monotonic() + wait_s)
        raise _PassingError(cause)

    async def _post(self, request: dict[str, Any]) -> tuple[httpx.Response, bytes]:
        body = bytearray()
        try:
            async with (
                asyncio.timeout(self._config.timeout_s),
                self._client.stream("POST", self._url, json=request) as response,
            ):
                async for chunk in response.aiter_raw():
                    body += chunk
                    if len(body) > MAX_RESPONSE_BYTES:
                        raise RewardError(f"{self._url} sent over {MAX_RESPONSE_BYTES:,} bytes; check its `url`.")
        except TimeoutError:
            raise _PassingError(f"{self._url} took over {self._config.timeout_s:g} s") from None
        except httpx.HTTPError as error:
            raise _PassingError(f"{self._url} can't be reached: {str(error) or type(error).__name__}") from None
        return response, bytes(body)

    def _adapt(self, sent: dict[str, Any], complaint: str) -> bool:
        """OpenAI's reasoning models refuse a temperature, and have another name for the cap."""
        if "max_tokens" in sent and "max_completion_tokens" in complaint and "nsupported" in complaint:
            self._settings.pop("max_tokens", None)
            self._settings["max_completion_tokens"] = self._config.max_tokens
            return True
        if "temperature" in sent and "temperature" in complaint:
            self._settings.pop("temperature", None)
            return True
        return False


def _retry_after_s(headers: httpx.Headers) -> float:
    """The header holds seconds or a date. A date is read against the server's own clock, if it tells it."""
    value = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError, OverflowError):
        if then := parsedate_tz(value):
            now = parsedate_tz(headers.get("date", ""))
            return mktime_tz(then) - (mktime_tz(now) if now else time.time())
    return 0.0

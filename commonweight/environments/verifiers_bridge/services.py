"""The side of the bridge that runs in a worker, with the library and the environment's own code."""

import asyncio
import json
import os
import signal
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from renderers.configs import CustomRendererConfig
from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.client import TrainClientConfig
from verifiers.v1.trace import Trace
from verifiers.v1.utils import loaders
from verifiers.v1.utils.generic import merge_defaults

from commonweight.environments.config import MAX_GENERATED_ROWS
from commonweight.environments.rows import MAX_WHOLE_ROW_CHARACTERS, check_limits
from commonweight.environments.user_code import USABLE_REWARD, is_usable_reward
from commonweight.environments.verifiers_bridge.endpoint import Endpoint
from commonweight.environments.verifiers_bridge.loading import describe, load_environment
from commonweight.environments.verifiers_bridge.messages import (
    MAX_LINE_BYTES,
    Connection,
    Failed,
    Prompt,
    Sampled,
    Scored,
    Start,
)
from commonweight.errors import UsageError
from commonweight.runtime.tasks import in_background

_TASKS_OF_AN_ENDLESS_SET = 10_000
_SECRET_VARIABLE = "COMMONWEIGHT_API_KEY"  # the library keeps a variable with such a name from its subprocesses
_RENDERER = f"{__package__}.renderer.Renderer"


class Tasksets:
    def __init__(self, table: dict[str, Any], folder: Path, max_turns: int) -> None:
        self._taskset = load_environment(table, folder, max_turns).config.taskset

    def read(self, changes: dict[str, Any], limit: int | None) -> str:
        """Return the tasks' data as JSON, because MessagePack has no integers beyond 64 bits."""
        try:
            config = type(self._taskset).model_validate(merge_defaults(self._taskset, changes))
            taskset = loaders.load_taskset(config)
            most = limit if taskset.bounded else min(limit or _TASKS_OF_AN_ENDLESS_SET, MAX_GENERATED_ROWS)
            rows = []
            for index, task in enumerate(islice(taskset, most)):
                rows.append(task.data.model_dump(mode="json"))
                check_limits(rows[-1], f"{self._taskset.id}, task {index}", MAX_WHOLE_ROW_CHARACTERS)
            return json.dumps(rows)
        except UsageError:
            raise
        except Exception as error:  # the environment's own code runs here
            raise UsageError(f"Can't read the tasks of {self._taskset.id}: {describe(error)}") from None


class Episodes:
    """Plays an episode for each connection to the socket at `address`, from `serve` until it is interrupted."""

    def __init__(self, table: dict[str, Any], folder: Path, max_turns: int, address: Path) -> None:
        self._env = load_environment(table, folder, max_turns)
        self._endpoint = Endpoint()
        os.environ[_SECRET_VARIABLE] = self._endpoint.secret
        # On the main thread, as graders that set alarms need.
        self._loop = asyncio.new_event_loop()
        started = self._loop.create_future()
        self._running = self._loop.create_task(self._run(address, started))
        self._loop.run_until_complete(asyncio.wait([started, self._running], return_when=asyncio.FIRST_COMPLETED))
        if self._running.done() and isinstance(error := self._running.exception(), Exception):
            raise UsageError(f"Can't start the environment {self._env.config.env_id}: {describe(error)}")

    def serve(self) -> None:
        self._loop.run_until_complete(self._running)

    async def _run(self, address: Path, started: asyncio.Future[None]) -> None:
        interrupted = asyncio.Event()
        self._loop.add_signal_handler(signal.SIGUSR1, interrupted.set)
        async with self._endpoint.serving() as url, self._env.serving(), in_background() as spawn:
            server = await asyncio.start_unix_server(
                lambda *ends: spawn(self._attend(Connection(*ends), url)), address, limit=MAX_LINE_BYTES, backlog=4096
            )
            with closing(server):
                started.set_result(None)
                await interrupted.wait()

    async def _attend(self, connection: Connection, url: str) -> None:
        """Play the connection's episode, and cancel it if the coordinator hangs up."""
        with closing(connection), suppress(EOFError, OSError):
            start: Start = await connection.receive(Start)
            replies: asyncio.Queue[Sampled] = asyncio.Queue()
            async with in_background(self._play(start, url, connection, replies)):
                while True:
                    replies.put_nowait(await connection.receive(Sampled))

    async def _play(self, start: Start, url: str, connection: Connection, replies: asyncio.Queue[Sampled]) -> None:
        sessions: list[str] = []
        sampled_by: dict[str, Trace] = {}

        def admit(trace: Trace) -> None:
            async def sample(tokens: list[int]) -> Sampled:
                sampled_by[trace.id] = trace
                connection.send(Prompt(tokens))
                if not (reply := await replies.get()).tokens:
                    trace.stop("context_length")  # so that it is scored as it stands
                return reply

            sessions.append(trace.id)
            self._endpoint.sessions[trace.id] = sample

        try:
            kind = self._env.taskset.task_type()
            task = kind(kind.data_type().model_validate(start.task), self._env.config.taskset.task)
            client = TrainClientConfig(
                base_url=url,
                api_key_var=_SECRET_VARIABLE,
                renderer=CustomRendererConfig(import_path=_RENDERER),
                renderer_model_name=start.tokenizer,
            )
            episode = await self._env.run_episode(task, ModelContext("policy", client), on_trace=admit)
            connection.send(self._score(episode, list(sampled_by.values())))
        except Exception as error:  # the environment's own code runs here
            connection.send(Failed(describe(error)))
        finally:
            for session in sessions:
                del self._endpoint.sessions[session]

    def _score(self, episode: Any, traces: list[Trace]) -> Scored | Failed:
        if not self._env.complete(episode):
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            return Failed(f"{errors[-1].type}: {errors[-1].message}" if errors else "its episode is not complete")
        # The library would score it as it stands, but its clock also runs while nodes are slow or absent.
        if late := next((trace for trace in episode.traces if trace.is_timeout), None):
            return Failed(f"it met its own time limit ({late.stop_condition}); raise `timeout` for its agent")
        if len(traces) != 1 or not traces[0].agent.trainable:
            return Failed("exactly one agent, a trainable one, must use the run's model; give any other a `client`")
        rewards = traces[0].rewards
        if rewards and all(rewards.values()):
            parts = {name: each.score for name, each in rewards.items()}
            if all(map(is_usable_reward, [traces[0].reward, *parts.values()])):
                return Scored(traces[0].reward, parts)
        return Failed(f"a reward is missing, or not {USABLE_REWARD} ({traces[0].stop_condition}, {rewards})")

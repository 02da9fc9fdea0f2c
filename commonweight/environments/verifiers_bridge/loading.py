"""Loads an environment so that it stays on this machine.

Left alone, the library runs agents in its makers' hosted sandboxes, sends judges to their hosted models, gives the
model a shell, and installs packages as it goes. None of that is a default here.
"""

import hashlib
import json
import os
import re
import sys
import tomllib
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from verifiers.v1 import runtimes
from verifiers.v1.configs.agent import AgentConfig, agent_config_fields
from verifiers.v1.configs.client import BaseClientConfig
from verifiers.v1.env import Env
from verifiers.v1.utils import loaders

from commonweight.errors import UsageError

_HOSTED_DOMAINS = ("pinference.ai", "primeintellect.ai")
_NO_URL = "unset://name-a-base-url"
_SCRIPT_METADATA = re.compile(r"^# /// script\n((?:#.*\n)+?)# ///$", re.MULTILINE)  # PEP 723


class _LocalRuntime(runtimes.SubprocessRuntime):  # type: ignore[misc]
    async def prepare_uv_script(self, script: str | bytes, env: object = None, *, activate: bool = True) -> list[str]:
        """Return a command that runs the script on our own Python. The library would fetch uv, and packages."""
        source = script if isinstance(script, str) else script.decode()
        for header in _SCRIPT_METADATA.findall(source):
            for requirement in tomllib.loads(re.sub(r"(?m)^# ?", "", header)).get("dependencies", []):
                if not any(metadata.distributions(name=re.split(r"[^\w.-]", requirement)[0])):
                    raise UsageError(f"The environment needs {requirement}; install it with pip.")
        name = f".{hashlib.sha256(source.encode()).hexdigest()}.py"
        await self.write(name, source.encode())
        return [sys.executable, str(self.workdir / name)]


def load_environment(table: dict[str, Any], folder: Path, max_turns: int) -> Env:
    """Load the environment that the library's `[env]` table names. It changes the process, so is for a worker."""
    _stay_local(json.dumps(table))
    os.chdir(folder)
    sys.path.append(str(folder))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(folder)]))
    try:
        config = loaders.resolve_env_config(json.loads(json.dumps(table)))  # it changes what it is given
        harnesses = config.agent_harnesses()
        seats = {
            role: _seat(role, agent, harnesses[role], table.get(role, {}), max_turns)
            for role, agent in agent_config_fields(config).items()
        }
        config = config.model_copy(update=seats)
        _refuse_hosted(config, json.dumps(table))
        return loaders.load_environment(config)
    except UsageError:
        raise
    except Exception as error:  # the environment's own code runs here
        raise UsageError(f"Can't load the environment in `environment.verifiers`: {describe(error)}") from None


def describe(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return "; ".join(f"`{'.'.join(map(str, each['loc']))}`: {each['msg']}" for each in error.errors()[:3])
    return f"{type(error).__name__}: {error}"


def _seat(role: str, agent: AgentConfig, harness: Any, written: dict[str, Any], max_turns: int) -> AgentConfig:
    runtime, runtime_was_chosen = agent.runtime, "type" in written.get("runtime", {})
    if not runtime_was_chosen and isinstance(runtime, runtimes.PrimeConfig):
        runtime = runtimes.SubprocessConfig()
    if isinstance(runtime, runtimes.SubprocessConfig):
        if agent.harness is None and harness.id == "bash":
            harness = loaders.harness_config_type("null")(id="null")
        if loaders.harness_class(harness.id).EXECUTES_CODE and not runtime_was_chosen:
            raise UsageError(
                f"The harness {harness.id!r} runs the model's commands, which needs a container; "
                f'set `{role}.runtime.type` in `environment.verifiers` to "docker", "podman" or "apptainer".'
            )
    return agent.model_copy(update={"runtime": runtime, "harness": harness, "max_turns": agent.max_turns or max_turns})


def _refuse_hosted(config: BaseModel, written: str) -> None:
    for key, part in _parts(config, "verifiers"):
        if isinstance(part, runtimes.PrimeConfig | runtimes.ModalConfig | runtimes.E2BConfig):
            raise UsageError(f'`{key}` is a hosted runtime; set its `type` to "subprocess" or "docker".')
        if isinstance(part, BaseClientConfig) and (part.base_url == _NO_URL or _is_unasked(part.base_url, written)):
            raise UsageError(f"`{key}` would call a hosted model by default; set its `base_url`.")


def _parts(value: object, key: str) -> Iterator[tuple[str, object]]:
    yield key, value
    children: Any = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for name, child in value if isinstance(value, BaseModel) else children:
        yield from _parts(child, f"{key}.{name}")


def _is_unasked(address: str, written: str) -> bool:
    return any(domain in address and domain not in written for domain in _HOSTED_DOMAINS)


def _stay_local(written: str) -> None:
    """Refuse the hosted runtimes and clients that an environment makes in code, where no config shows them."""
    class_of = runtimes._runtime_cls  # every runtime and tunnel begins with this look-up

    def local_class_of(config: Any) -> Any:
        if not class_of(config).is_local:
            raise UsageError(f"The environment asked for the hosted runtime {config.type!r}; give it a local one.")
        return _LocalRuntime if config.type == "subprocess" else class_of(config)

    def refuse_look_ups(event: str, arguments: tuple[object, ...]) -> None:
        if event == "socket.getaddrinfo" and _is_unasked(str(arguments[0]), written):
            raise PermissionError(f"{arguments[0]!r} is a hosted service that the run's config doesn't name.")

    runtimes._runtime_cls = local_class_of
    sys.addaudithook(refuse_look_ups)
    os.environ["PRIME_INFERENCE_URL"] = _NO_URL
    unproxied = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    os.environ["no_proxy"] = ",".join(filter(None, [unproxied, "127.0.0.1", "localhost", *_HOSTED_DOMAINS]))

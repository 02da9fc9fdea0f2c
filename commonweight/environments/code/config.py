"""The `[environment.sandbox]` section of run.toml."""

from typing import Annotated

from msgspec import Meta, Struct


class SandboxConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    cpu_seconds: Annotated[
        int, Meta(ge=1, le=3600, description="CPU time for a program. It may take three times that by the clock.")
    ] = 10
    memory_mb: Annotated[int, Meta(ge=64, le=1_000_000, description="Memory for a program.")] = 1024

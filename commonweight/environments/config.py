"""The `[[environment]]` and `[sampling]` sections of run.toml."""

from typing import Annotated

from msgspec import Meta, Struct

from commonweight.environments.source_config import SourceConfig
from commonweight.protocol.limits import MAX_LEASE_TURNS, MAX_TURN_TOKENS


class EnvironmentConfig(SourceConfig, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class SamplingConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    group_size: Annotated[int, Meta(ge=2, le=MAX_LEASE_TURNS, description="Episodes compared for each task.")] = 8
    temperature: Annotated[float, Meta(ge=0.01, le=100, description="For training and evaluation alike.")] = 1.0
    max_tokens: Annotated[int, Meta(ge=1, lt=MAX_TURN_TOKENS, description="The most tokens in a turn.")] = 512

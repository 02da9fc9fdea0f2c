"""The messages between a coordinator and its verifiers on other machines, which travel by the work protocol."""

from typing import Annotated

from msgspec import Meta, Struct, field

from commonweight.protocol import limits
from commonweight.protocol.envelope import Message
from commonweight.protocol.ids import Cid
from commonweight.protocol.messages import Count, PackedTokens, Temperature

MAX_CASE_TOKENS = 1 << 18  # prompts and caps; at 12 bytes a token, what is found fits one request
MAX_CASE_TURNS = 4096


class Exhibit(Struct, frozen=True):
    """One turn to replay: the tokens as a node sent them, after their whole `prompt`."""

    prompt: PackedTokens
    seed: Annotated[bytes, Meta(min_length=32, max_length=32)]
    temperature: Temperature
    tokens: PackedTokens


class Review(Message, frozen=True):
    """Asks for a case on one of `policies`, and hands in what was `found` in case number `case`.

    For each of its exhibits, that is little-endian float32: the margins, then the log-probabilities at the exhibit's
    temperature, then those at temperature 1.
    """

    KIND = 24
    policies: Annotated[list[Cid], Meta(max_length=limits.MAX_POLICIES)]
    latest: Cid | None
    case: Count = 0
    found: Annotated[list[bytes], Meta(max_length=MAX_CASE_TURNS)] = field(default_factory=list)


class Case(Message, frozen=True):
    """Hands a remote verifier `exhibits` to replay on `policy`. With none, there is nothing to do just now.

    `policies` are those worth holding, the latest first.
    """

    KIND = 25
    policies: Annotated[list[Cid], Meta(max_length=limits.MAX_POLICIES)]
    number: Count = 0
    policy: Cid | None = None
    exhibits: Annotated[list[Exhibit], Meta(max_length=MAX_CASE_TURNS)] = field(default_factory=list)
    finished: bool = False

"""The multiaddrs that people give us: TCP over IPv4, IPv6 or a DNS name, directly or through a relay."""

import re
from typing import NamedTuple

import base58
from multiaddr import Multiaddr

from commonweight.errors import UsageError
from commonweight.protocol.ids import PeerId, peer_id_of

_LISTEN_EXAMPLE = "/ip4/0.0.0.0/tcp/4001"
_PEER_EXAMPLE = "/ip4/203.0.113.7/tcp/4001/p2p/12D3KooW..."
_TCP = re.compile(r"/(ip4|ip6|dns|dns4|dns6)/([^/,%\s]+)/tcp/([0-9]{1,5})(/.*)?")
_PEER = re.compile(r"(?:/p2p/\w+/p2p-circuit)?/p2p/(\w+)")


class Endpoint(NamedTuple):
    kind: str
    host: str
    port: int

    def __str__(self) -> str:
        return f"/{self.kind}/{self.host}/tcp/{self.port}"

    @property
    def is_dialable(self) -> bool:
        return self.port != 0 and self.host not in ("0.0.0.0", "::")


def check_listen_address(text: str) -> None:
    """For listen and announce addresses alike."""
    if _split(text, _LISTEN_EXAMPLE)[1]:
        raise _bad_address(text, "must end at its port", _LISTEN_EXAMPLE)


def check_announce_address(text: str) -> None:
    check_listen_address(text)
    _check_dialable(text, _PEER_EXAMPLE.partition("/p2p/")[0])


def peer_of(address: str) -> PeerId:
    match = _PEER.fullmatch(_split(address, _PEER_EXAMPLE)[1])
    if not match:
        raise _bad_address(address, "does not end in /p2p/ and a peer id", _PEER_EXAMPLE)
    _check_dialable(address, _PEER_EXAMPLE)
    try:
        peer = peer_from_bytes(base58.b58decode(match[1]))
    except ValueError:
        peer = None
    if peer is None:
        raise _bad_address(address, "does not end in the id of an Ed25519 key", _PEER_EXAMPLE)
    return peer


def endpoint_of(address: str) -> Endpoint:
    """Where the TCP connection goes: for a relayed address, to the relay."""
    return _split(address, _PEER_EXAMPLE)[0]


def peer_from_bytes(binary_id: bytes) -> PeerId | None:
    """None for libp2p's other kinds of key, which can't sign our messages."""
    peer = peer_id_of(binary_id[-32:])
    return peer if len(binary_id) == 38 and base58.b58decode(peer) == binary_id else None


def _split(text: str, example: str) -> tuple[Endpoint, str]:
    match = _TCP.fullmatch(text)
    if not match:
        raise _bad_address(text, "is not a multiaddr with a host and a TCP port", example)
    endpoint = Endpoint(match[1], match[2], int(match[3]))
    for part, fault in (
        (f"/{endpoint.kind}/{endpoint.host}", "has a malformed host"),
        (str(endpoint), "has a port above 65535"),
        (text, "is malformed or cut short after its port"),
    ):
        try:
            Multiaddr(part)
        except (ValueError, LookupError):
            raise _bad_address(text, fault, example) from None
    return endpoint, match[4] or ""


def _check_dialable(text: str, example: str) -> None:
    if not endpoint_of(text).is_dialable:
        raise _bad_address(text, "has a wildcard host or port 0, which nobody can dial", example)


def _bad_address(text: str, fault: str, example: str) -> UsageError:
    return UsageError(f"The address {text!r} {fault}; write it like {example}")

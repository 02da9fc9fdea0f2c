"""Parses and checks addresses, and decides which of them may be dialled.

A multiaddr here is TCP over IPv4, IPv6 or a DNS name, directly or through a relay.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from ipaddress import IPv6Address, ip_address, ip_network
from typing import NamedTuple

import base58
from multiaddr import Multiaddr

from commonweight.errors import UsageError
from commonweight.protocol.ids import PeerId, peer_id_of

_LISTEN_EXAMPLE = "/ip4/0.0.0.0/tcp/4001"
_PEER_EXAMPLE = "/ip4/203.0.113.7/tcp/4001/p2p/12D3KooW..."
_TCP = re.compile(r"/(ip4|ip6|dns|dns4|dns6)/([^/,%\s]+)/tcp/([0-9]{1,5})(/.*)?")
_PEER = re.compile(r"(?:/p2p/(\w+)/p2p-circuit)?/p2p/(\w+)")
_CACHED_PEERS = 8192
_MAX_CONFIGURED = 256
_MAX_CONFIGURED_CHARACTERS = 512  # as in an invite

HOST_PATTERN = r"[A-Za-z0-9_.-]{1,253}|\[[0-9A-Fa-f:.]{2,45}]"


class Endpoint(NamedTuple):
    """A host and a TCP port. `kind` is the multiaddr's: ip4, ip6, dns, dns4 or dns6."""

    kind: str
    host: str
    port: int

    def __str__(self) -> str:
        return f"/{self.kind}/{self.host}/tcp/{self.port}"

    @property
    def is_dialable(self) -> bool:
        return self.port != 0 and self.host not in ("0.0.0.0", "::")

    @property
    def is_named(self) -> bool:
        return self.kind.startswith("dns")


class Route(NamedTuple):
    """An address of `peer`. With a `relay`, the endpoint is the relay's."""

    endpoint: Endpoint
    peer: PeerId
    relay: PeerId | None = None

    def __str__(self) -> str:
        return f"{self.location}/p2p/{self.peer}"

    @property
    def location(self) -> str:
        return f"{self.endpoint}/p2p/{self.relay}/p2p-circuit" if self.relay else str(self.endpoint)


def split_host_port(text: str) -> tuple[str, int]:
    """Parse HOST:PORT, or raise `ValueError`. An IPv6 host keeps its brackets."""
    found = re.fullmatch(rf"({HOST_PATTERN}):([0-9]{{1,5}})", text)
    if not found or int(found[2]) >= 1 << 16:
        raise ValueError(f"{text!r} is not HOST:PORT; write it like 127.0.0.1:7470")
    return found[1], int(found[2])


def check_addresses(listen: Sequence[str], announce: Sequence[str], entry_peers: Sequence[str]) -> None:
    """Raise `UsageError` unless the user's addresses are all well formed, and within the limits."""
    for name, addresses, check in (
        ("listen", listen, check_listen_address),
        ("announce", announce, check_announce_address),
        ("entry_peers", entry_peers, route_of),
    ):
        if len(addresses) > _MAX_CONFIGURED:
            raise UsageError(f"`{name}` has {len(addresses)} addresses; give at most {_MAX_CONFIGURED}.")
        for address in addresses:
            if len(address) > _MAX_CONFIGURED_CHARACTERS:
                raise UsageError(f"An address in `{name}` is longer than {_MAX_CONFIGURED_CHARACTERS} characters.")
            check(address)


def check_listen_address(text: str) -> None:
    """Raise `UsageError` unless `text` is a host and a TCP port, with nothing after it."""
    if _split(text, _LISTEN_EXAMPLE)[1]:
        raise _bad_address(text, "must end at its port", _LISTEN_EXAMPLE)


def check_announce_address(text: str) -> None:
    """Raise `UsageError` unless `text` is a listen address that others could dial."""
    check_listen_address(text)
    _check_dialable(text, _PEER_EXAMPLE.partition("/p2p/")[0])


@functools.lru_cache(_CACHED_PEERS)
def route_of(address: str) -> Route:
    """Parse an address that ends in a peer id, or raise `UsageError`."""
    endpoint, rest = _split(address, _PEER_EXAMPLE)
    if not (match := _PEER.fullmatch(rest)):
        raise _bad_address(address, "does not end in /p2p/ and a peer id", _PEER_EXAMPLE)
    _check_dialable(address, _PEER_EXAMPLE)
    if not all(map(_is_peer, filter(None, match.groups()))):
        raise _bad_address(address, "does not end in the id of an Ed25519 key", _PEER_EXAMPLE)
    return Route(endpoint, match[2], match[1])


def peer_of(address: str) -> PeerId:
    return route_of(address).peer


def endpoint_of(address: str) -> Endpoint:
    """Return where the TCP connection goes, which for a relayed address is the relay."""
    return _split(address, _PEER_EXAMPLE)[0]


def reachability(addresses: Sequence[str]) -> str:
    """Say how others reach the peer with these addresses: direct, relayed or outbound-only."""
    if not addresses:
        return "outbound-only"
    return "relayed" if all(route_of(address).relay for address in addresses) else "direct"


@functools.lru_cache(_CACHED_PEERS)
def peer_bytes(peer: PeerId) -> bytes:
    return base58.b58decode(peer)


def peer_from_bytes(binary_id: bytes) -> PeerId | None:
    """Decode a binary peer id. Returns None for a key other than Ed25519, which can't sign our messages."""
    peer = _peer_with_key(binary_id[-32:])
    return peer if len(binary_id) == 38 and peer_bytes(peer) == binary_id else None


_peer_with_key = functools.lru_cache(_CACHED_PEERS)(peer_id_of)  # base58 is slow, and every stream names its peer


def _is_peer(text: str) -> bool:
    try:
        return peer_from_bytes(base58.b58decode(text)) == text
    except ValueError:
        return False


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


class Zone(Enum):
    """The part of the network that an IP address belongs to."""

    LOOPBACK = auto()
    PRIVATE = auto()
    PUBLIC = auto()
    SPECIAL = auto()  # link-local, where clouds keep their metadata; multicast; unspecified; unassigned


# The first match counts. Spelled out, because what `ipaddress` calls private differs between releases of Python.
_ZONES = [
    (ip_network(network), zone)
    for zone, networks in (
        (Zone.LOOPBACK, "127.0.0.0/8 ::1/128"),
        (Zone.PRIVATE, "10.0.0.0/8 100.64.0.0/10 172.16.0.0/12 192.168.0.0/16 198.18.0.0/15 fc00::/7"),
        (Zone.SPECIAL, "0.0.0.0/8 169.254.0.0/16 224.0.0.0/3 2001::/32 2002::/16"),
        (Zone.PUBLIC, "0.0.0.0/0 2000::/3"),
    )
    for network in networks.split()
]


def zone_of(host: str) -> Zone:
    ip = ip_address(host)
    if isinstance(ip, IPv6Address):
        ip = ip.ipv4_mapped or ip
    return next((zone for network, zone in _ZONES if ip in network), Zone.SPECIAL)


def is_loopback(endpoint: Endpoint) -> bool:
    return endpoint.host == "localhost" if endpoint.is_named else zone_of(endpoint.host) is Zone.LOOPBACK


class AddressFilter:
    """Decides which hosts we may dial, so that a peer can't point us at a private network.

    The rule follows from the hosts that the user named, as in an invite. If one of them is public, only public hosts
    are permitted.
    """

    def __init__(self, named: Iterable[Endpoint]) -> None:
        self._named = {zone_of(endpoint.host) for endpoint in named if not endpoint.is_named}

    def add(self, host: str) -> None:
        """Count `host` as named by the user, since one of the user's DNS names has resolved to it."""
        self._named.add(zone_of(host))

    def permits(self, host: str) -> bool:
        zone = zone_of(host)
        if not self._named or not self._named <= {Zone.LOOPBACK, Zone.PRIVATE}:
            return zone is Zone.PUBLIC
        return zone in self._named or (zone is Zone.PUBLIC and Zone.PRIVATE in self._named)

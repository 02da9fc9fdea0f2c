"""Which addresses a peer may dial on another's word. A stranger must not steer it into its owner's home network."""

from collections.abc import Iterable
from enum import Enum, auto
from ipaddress import IPv6Address, ip_address, ip_network

from commonweight.swarm.addresses import Endpoint


class Zone(Enum):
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


class Scope:
    """Follows from the hosts that the user named, as in an invite. One public host among them makes it public."""

    def __init__(self, named: Iterable[Endpoint]) -> None:
        self._named = {zone_of(endpoint.host) for endpoint in named if not endpoint.is_named}

    def add(self, host: str) -> None:
        """For a DNS name of the user's, each time that it is resolved."""
        self._named.add(zone_of(host))

    def permits(self, host: str) -> bool:
        zone = zone_of(host)
        if not self._named or not self._named <= {Zone.LOOPBACK, Zone.PRIVATE}:
            return zone is Zone.PUBLIC
        return zone in self._named or (zone is Zone.PUBLIC and Zone.PRIVATE in self._named)

"""The `[swarm]` section of run.toml."""

from typing import Annotated

import msgspec
from msgspec import Meta

from commonweight.swarm.addresses import check_addresses


class SwarmConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    listen: Annotated[
        list[str], Meta(description="Multiaddrs to accept connections on. Port 0 picks a free port and keeps it.")
    ] = msgspec.field(default_factory=lambda: ["/ip4/127.0.0.1/tcp/0"])
    announce: Annotated[
        list[str], Meta(description="Multiaddrs that others should dial, where they differ from `listen`.")
    ] = []
    entry_peers: Annotated[
        list[str], Meta(description="Multiaddrs of bootstrap peers, each ending in /p2p/ and the peer's id.")
    ] = []

    def __post_init__(self) -> None:
        check_addresses(self.listen, self.announce, self.entry_peers)

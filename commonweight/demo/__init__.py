"""A whole swarm on loopback, with one node that cheats."""

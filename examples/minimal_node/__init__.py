"""A node written from docs/protocol.md and docs/sampling.md alone. It imports nothing of Commonweight."""

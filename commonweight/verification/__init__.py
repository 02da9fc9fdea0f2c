"""Replay of results, verdicts, the standing of nodes, and proofs."""

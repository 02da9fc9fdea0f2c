"""Checks nodes' results by replaying them, tracks each node's standing, and proves and audits verdicts."""

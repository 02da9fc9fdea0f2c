"""Fuzzes what a peer or a stranger's file can reach: `python -m fuzz`. docs/threat-model.md has more."""

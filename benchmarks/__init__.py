"""Measurements that the docs quote. Each script runs from the repository's root."""

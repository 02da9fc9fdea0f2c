"""Runs a model's programs in a sandbox: against hidden tests, or as a tool."""

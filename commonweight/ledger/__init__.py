"""The record of a run, and the credit and status computed from it."""

"""Advantages, the GRPO loss, optimizer steps and checkpoints."""

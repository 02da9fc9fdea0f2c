"""Reinforcement learning for language models on a peer-to-peer network of untrusted machines."""

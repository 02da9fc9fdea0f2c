"""The engine for any causal model built into transformers, on CUDA, MPS or a CPU."""

from commonweight.rollout.transformers_engine.engine import TransformersEngine

__all__ = ["TransformersEngine"]

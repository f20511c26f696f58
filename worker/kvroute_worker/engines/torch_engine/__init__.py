"""A decoder-only transformers model on a paged KV cache."""

from kvroute_worker.engines.torch_engine.loading import load_engines

__all__ = ["load_engines"]

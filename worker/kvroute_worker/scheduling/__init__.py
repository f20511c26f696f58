"""Continuous batching, with no I/O, clock or tensors."""

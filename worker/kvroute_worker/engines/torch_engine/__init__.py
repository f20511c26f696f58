"""A decoder-only transformers model on a paged KV cache."""

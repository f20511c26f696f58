"""KV blocks as tensors: one pool, and the library classes that are shapes over it."""

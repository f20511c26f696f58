"""KV blocks as tensors: the pool, and the library classes that present it in other projects' APIs."""

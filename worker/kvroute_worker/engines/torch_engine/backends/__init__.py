"""The ways to run a forward pass on the pool. The scheduler, the pool and the sampler are shared."""

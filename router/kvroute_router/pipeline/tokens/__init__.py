"""Requests on our own workers, which get token ids over the bus."""

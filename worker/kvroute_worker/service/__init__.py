"""A worker on the bus."""

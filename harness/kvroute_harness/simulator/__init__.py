"""The real placer, queue and scheduler on a virtual clock."""

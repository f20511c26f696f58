"""Who waits, and who is refused."""

"""What tenants use: the rates that limit it, and the log that records it."""

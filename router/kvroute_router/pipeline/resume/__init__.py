"""Continuing a broken stream on another outside engine. Nothing here names an API or an engine."""

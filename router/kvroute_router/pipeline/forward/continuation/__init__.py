"""Carrying a broken stream on with another outside engine, so that the client sees one reply."""

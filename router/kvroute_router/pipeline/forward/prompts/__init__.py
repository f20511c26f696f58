"""What an outside engine makes of a request: its conversions, asking it, and how far we are trusted."""

"""What watching a fleet finds, and what it costs."""

"""Rollouts, rates and the usage log of a fleet that teams share, with real processes."""

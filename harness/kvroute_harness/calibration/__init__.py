"""Fitting the timing of an engine's steps to a recording."""

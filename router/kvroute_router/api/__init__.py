"""The HTTP input. This file imports nothing, so that the settings load quickly."""

"""Dynamo's Python entry points, as an adapter onto the settings and start-up code of the commands."""

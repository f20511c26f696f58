"""The router. Internal: import public names from `kvroute`."""

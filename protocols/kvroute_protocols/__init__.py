"""What routers and workers agree on. Internal: import public names from `kvroute`."""

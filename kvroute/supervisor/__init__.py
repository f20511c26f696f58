"""`kvroute router --processes N`: a parent that holds the port, and the routers that it runs on it."""

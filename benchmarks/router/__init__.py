"""The CPU and memory that the router and its parts use."""

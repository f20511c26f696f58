"""Finds the prefill that tenants waste by changing a prompt before content that repeats."""

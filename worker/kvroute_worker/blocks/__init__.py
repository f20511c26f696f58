"""Keeps account of KV blocks by number and id, with no tensors."""

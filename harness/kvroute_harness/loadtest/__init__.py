"""Driving an OpenAI-compatible endpoint with a workload."""

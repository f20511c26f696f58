"""Watches vLLM and SGLang servers, and speaks for them on the bus. Requests never pass through here."""

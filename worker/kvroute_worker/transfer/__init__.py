"""Moves KV blocks straight from one worker to another.

A router sends the source a Grant and the destination a Pull with the same ticket. The destination connects,
sends one Fetch, and reads Pieces until an empty one. For a large transfer it asks for several streams. A
source that agrees says so first, the destination makes the other connections, and each piece's bytes are
shared out among them.
"""

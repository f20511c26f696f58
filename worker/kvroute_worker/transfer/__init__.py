"""Moving KV blocks straight from one worker to another.

A router sends the source a Grant and the destination a Pull with the same ticket. The destination connects,
sends one Fetch, and reads Pieces until an empty one.
"""

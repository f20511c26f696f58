"""Requests on outside engines, which get the client's own body over HTTP."""

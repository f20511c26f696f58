"""A request, as both ways of carrying it see it."""

"""A request's life, whichever way it is carried."""

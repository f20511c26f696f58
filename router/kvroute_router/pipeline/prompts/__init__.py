"""Finding the tokens that an outside engine will make of a request."""

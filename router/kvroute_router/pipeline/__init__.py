"""A request from tokenizing to release."""

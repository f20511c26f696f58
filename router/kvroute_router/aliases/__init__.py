"""The names that clients use for models, and which served model answers to each."""

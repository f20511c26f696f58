"""A router's settings. A field's name is its flag and its variable, so none is ever renamed."""

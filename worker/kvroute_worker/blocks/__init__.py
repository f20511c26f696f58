"""Block accounting, in plain integers and ids."""

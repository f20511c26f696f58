"""What runs a scheduled step: a real model, or something that stands in for one."""

"""From settings to running workers."""

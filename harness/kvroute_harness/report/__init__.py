"""How `simulate` and `loadtest` show their runs: progress, a table, JSON lines and an HTML page."""

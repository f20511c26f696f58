"""Reading traces: our own recordings, and the formats in which others publish theirs."""

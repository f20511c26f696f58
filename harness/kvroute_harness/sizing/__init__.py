"""The searches of `simulate`: how many workers are needed, how much load fits, and whether to split."""

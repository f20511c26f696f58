"""The torch engine on one GPU, against the least time that the card allows."""

"""What each worker has been sent, and how fast it is."""

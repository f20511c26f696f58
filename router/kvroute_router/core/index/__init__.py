"""What each worker has cached."""

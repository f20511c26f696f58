"""What `kvroute status` and `kvroute doctor` are made of."""

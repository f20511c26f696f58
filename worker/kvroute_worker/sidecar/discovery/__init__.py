"""Where the list of engines comes from while it changes: a file, DNS or Kubernetes."""

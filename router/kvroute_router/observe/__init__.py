"""What a router tells its operators: explanations, metrics and traces. Nothing here decides a placement."""

"""KServe's v2 protocol over gRPC."""

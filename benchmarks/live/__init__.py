"""The latency and throughput that clients get from real processes."""

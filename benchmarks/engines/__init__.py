"""The speed and accuracy of engines on a CPU. Those on a GPU are measured in benchmarks/gpu/."""

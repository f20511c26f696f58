"""torch's own operators, on any device. The CUDA back end is checked against this one."""

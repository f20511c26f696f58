"""Triton attention, compiled layers and CUDA graphs.

Under Triton's interpreter it also runs on a CPU, without the last two, which is how it is tested there.
"""

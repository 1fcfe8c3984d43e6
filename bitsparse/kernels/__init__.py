"""Triton kernels: `portable` for any GPU, and `hopper` for the H100 and its kin."""

"""The steps of the blocks in plain PyTorch: the path of a CPU, and the oracle for the kernels."""

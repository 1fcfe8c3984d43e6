"""Kernels for sm_90 and 16-bit types, in Gluon.

Compaction is fast only if each thread writes its own values to shared memory, which Triton's block operations cannot
say. So here one warp owns a tile, and the code is written for one thread: every value is a scalar that differs from
lane to lane (`ptx`, `warp`). `tiles` launches those warps alone, and `fused` launches them beside a `matmul`.

The price is two assumptions about the compiler: that it leaves scalar code per-thread, and where it places shared
memory. `backends` therefore picks these kernels only on the Triton versions that they were tested with.
"""

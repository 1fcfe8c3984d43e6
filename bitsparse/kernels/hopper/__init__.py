"""The kernels for sm_90 and types of 16 or 8 bits, in Gluon.

Compaction is fast only if each thread writes its own values to shared memory, which Triton's block operations cannot
say. So here one warp owns a tile (`warp`). `tiles` launches those warps alone, and `fused` beside a `matmul`.
`lean`, `head` and `fp8` have that matmul's other epilogues, and `backend` gathers all of them.
"""

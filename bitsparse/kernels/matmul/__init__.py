"""A matmul for sm_90 in 16 or 8 bits, in Gluon, whose epilogue is the caller's and runs beside the multiplication.

    class Doubled(NamedTuple):                   # an epilogue's operands: tensors, numbers, constants or more tuples
        out: Tensor

    @gluon.jit
    def double(tile, operands):                  # called once for each tile of 64 x 64 of the product
        for q in gl.static_range(16):
            quad = [ptx.pairwise("add", pair, pair, gl.bfloat16) for pair in tiles.staged_quad(tile, q)]
            tiles.store_quad(operands.out, tile, quad, q)

    matmul(a, b, Epilogue(double, Doubled(out)), b_by_rows=True)

One warp owns a tile, and an epilogue is written for one of its threads: every value is a scalar that differs from lane
to lane. `tiles` says which values a lane holds, and `ptx` has the instructions. An epilogue must hold no operation of
Triton's that synchronises warps.

This assumes that the compiler leaves scalar code per-thread and, before Triton 3.9, where it places shared memory.
`kernels.choice` therefore picks it only on the Triton versions that it was tested with.
"""

from . import ptx, tiles
from .kernel import Epilogue, Marked, matmul
from .pipeline import sharing_a_counter

__all__ = ["Epilogue", "Marked", "matmul", "ptx", "sharing_a_counter", "tiles"]

"""Kernels that stand in for pieces of a traced model, and keep as little as they can for backward.

`plain` says what each piece computes, `matching` finds exactly that in a graph, and `pieces` puts the stand-ins there.
Whatever is not found stays as it was written. Each stand-in is an autograd function over the steps in `reference`,
which `kernels` has in Triton.
"""

from bitsparse.blocks.options import FP8, Options
from speedrun.lean.pieces import stand_in

__all__ = ["FP8", "Options", "stand_in"]

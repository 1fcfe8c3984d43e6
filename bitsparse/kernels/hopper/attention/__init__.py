"""Causal attention's backward, with the backward of the rotary and of the heads' norms as its epilogue.

It has the two passes of `portable.attention`, so every sum has a fixed order. A job is 128 positions of one head: of
queries in the first pass, and of keys in the second. Two warp groups own 64 of them each. One warp loads the other
positions into a ring, 64 at a step, from the diagonal outwards.

The groups share that ring and nothing else. So one has the tensor cores while the other takes its exponentials, or
turns its gradient back into the layer's.
"""

from .kernel import attend_backward

__all__ = ["attend_backward"]

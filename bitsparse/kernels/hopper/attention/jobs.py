"""Which positions a job has, and which others it goes through."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


class Sizes(NamedTuple):
    rows: gl.tensor
    positions: gl.tensor
    blocks: gl.tensor  # of 128 positions
    HEADS: gl.constexpr  # that have jobs
    GROUP: gl.constexpr  # heads of q for each of k
    WIDTH: gl.constexpr
    OF_KEYS: gl.constexpr


class Place(NamedTuple):
    row: gl.tensor
    head: gl.tensor
    first: gl.tensor  # position


@gluon.jit
def place_of(job: gl.tensor, sizes: Sizes, HALF: gl.constexpr = 0) -> Place:
    """A head's jobs follow each other, so that they share its tensors in L2. The longest comes first."""
    sequence = job // sizes.blocks
    block = job % sizes.blocks if sizes.OF_KEYS else sizes.blocks - 1 - job % sizes.blocks
    return Place(sequence // sizes.HEADS, sequence % sizes.HEADS, block * 128 + HALF * 64)


@gluon.jit
def steps_after(place: Place, sizes: Sizes) -> gl.tensor:
    """How many steps follow the one on the diagonal."""
    return 2 * sizes.blocks - 1 - place.first // 64 if sizes.OF_KEYS else place.first // 64

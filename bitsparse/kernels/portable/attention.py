"""Causal attention's backward, with every sum in a fixed order. `reference.attention` has the mathematics.

PyTorch's kernels add to the gradient of q from many programs at once, in whatever order those finish. Here one pass
makes that gradient and another those of k and v. So each sum stays in one program, and the scores are computed twice.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ... import compat
from ...reference.attention import Attended, Parts
from .head import LOG2_E

_OWN = 64  # positions of a program
_STEP = 32  # of the other positions, which it goes through


@triton.jit
def _load(heads: tl.tensor_descriptor, head: tl.tensor, position: tl.tensor) -> tl.tensor:
    """Positions past the end are zeros."""
    return heads.load([tl.program_id(2), head, position, 0]).reshape(heads.block_shape[2], heads.block_shape[3])


@triton.jit
def _store(heads: tl.tensor_descriptor, position: tl.tensor, values: tl.tensor) -> None:
    heads.store([tl.program_id(2), tl.program_id(1), position, 0], values.to(heads.dtype).reshape(heads.block_shape))


@triton.jit
def queries_kernel(
    queries: tl.tensor_descriptor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    outs: tl.tensor_descriptor,
    grads: tl.tensor_descriptor,
    d_queries: tl.tensor_descriptor,
    log_totals: tl.tensor,
    notes: tl.tensor,  # [rows, heads, 2, padded positions]: each total's logarithm to base 2, and ⟨grad, out⟩
    scale: tl.float32,
    positions: tl.int32,
    padded: tl.int32,
    GROUP: tl.constexpr,
) -> None:
    OWN: tl.constexpr = queries.block_shape[2]
    STEP: tl.constexpr = keys.block_shape[2]
    head = tl.program_id(1)
    sequence = tl.program_id(2).to(tl.int64) * tl.num_programs(1) + head
    first = padded - (tl.program_id(0) + 1) * OWN  # The longest programs start first.
    position = first + tl.arange(0, OWN)
    q = _load(queries, head, first)
    grad = _load(grads, head, first)
    delta = tl.sum(grad.to(tl.float32) * _load(outs, head, first), 1)
    log_total = tl.load(log_totals + sequence * positions + position, mask=position < positions, other=0.0) * LOG2_E
    tl.store(notes + 2 * sequence * padded + position, log_total)
    tl.store(notes + (2 * sequence + 1) * padded + position, delta)

    dq = tl.zeros(q.shape, tl.float32)
    tl.assume(first + OWN > 0)  # or ptxas serializes the matmuls of a loop that might not run
    for start in range(0, first + OWN, STEP):
        k = _load(keys, head // GROUP, start)
        v = _load(values, head // GROUP, start)
        scores = tl.dot(q, k.T)
        d_shares = tl.dot(grad, v.T)
        shares = tl.exp2(scores * (scale * LOG2_E) - log_total[:, None])
        shares = tl.where((position - start)[:, None] >= tl.arange(0, STEP)[None, :], shares, 0.0)
        dq = tl.dot((shares * (d_shares - delta[:, None])).to(k.dtype), k, dq)
    _store(d_queries, first, dq * scale)


@triton.jit
def keys_kernel(
    queries: tl.tensor_descriptor,
    keys: tl.tensor_descriptor,
    values: tl.tensor_descriptor,
    grads: tl.tensor_descriptor,
    d_keys: tl.tensor_descriptor,
    d_values: tl.tensor_descriptor,
    notes: tl.tensor,
    scale: tl.float32,
    padded: tl.int32,
    GROUP: tl.constexpr,
) -> None:
    OWN: tl.constexpr = keys.block_shape[2]
    STEP: tl.constexpr = queries.block_shape[2]
    first = tl.program_id(0) * OWN
    position = first + tl.arange(0, OWN)
    k = _load(keys, tl.program_id(1), first)
    v = _load(values, tl.program_id(1), first)
    notes += 2 * tl.program_id(2).to(tl.int64) * tl.num_programs(1) * GROUP * padded
    dk = tl.zeros(k.shape, tl.float32)
    dv = tl.zeros(k.shape, tl.float32)
    steps = (padded - first) // STEP * GROUP
    tl.assume(steps > 0)
    for step in range(steps):
        head = tl.program_id(1) * GROUP + step % GROUP
        start = first + step // GROUP * STEP
        q = _load(queries, head, start)
        grad = _load(grads, head, start)
        note = notes + 2 * head * padded + start + tl.arange(0, STEP)
        log_total = tl.load(note)
        delta = tl.load(note + padded)
        scores = tl.dot(k, q.T)
        d_shares = tl.dot(v, grad.T)
        shares = tl.exp2(scores * (scale * LOG2_E) - log_total[None, :])
        shares = tl.where((position - start)[:, None] <= tl.arange(0, STEP)[None, :], shares, 0.0)
        dv = tl.dot(shares.to(q.dtype), grad, dv)
        dk = tl.dot((shares * (d_shares - delta[None, :])).to(q.dtype), q, dk)
    _store(d_keys, first, dk * scale)
    _store(d_values, first, dv)


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Attended:
    q, k, v = map(describable, (q, k, v))
    return Attended(q, k, v, *compat.causal_attention(q, k, v, scale))


def attend_backward(attended: Attended, scale: float, grad: Tensor, parts: Parts) -> tuple[Tensor | None, ...]:
    q, k, v, out, log_totals = attended
    grad = describable(grad)
    rows, heads, positions, _ = q.shape
    group = heads // k.size(1)
    blocks = triton.cdiv(positions, _OWN)
    padded = blocks * _OWN
    notes = log_totals.new_empty(rows, heads, 2, padded)
    dq, dk, dv = map(torch.empty_like, (q, k, v))

    tensors = *_in_blocks(_OWN, q), *_in_blocks(_STEP, k, v), *_in_blocks(_OWN, out, grad, dq), log_totals.contiguous()
    queries_kernel[blocks, heads, rows](*tensors, notes, scale, positions, padded, group, num_stages=2)
    tensors = *_in_blocks(_STEP, q), *_in_blocks(_OWN, k, v), *_in_blocks(_STEP, grad), *_in_blocks(_OWN, dk, dv)
    keys_kernel[blocks, k.size(1), rows](*tensors, notes, scale, padded, group, num_stages=2)
    return dq, dk, dv


def describable(heads: Tensor) -> Tensor:
    """A descriptor needs contiguous channels that start on 16 bytes."""
    *strides, channel_stride = heads.stride()
    is_aligned = heads.data_ptr() % 16 == 0 and all(stride and stride * heads.itemsize % 16 == 0 for stride in strides)
    return heads if is_aligned and channel_stride == 1 else heads.new_empty(heads.shape).copy_(heads)


def _in_blocks(positions: int, *tensors: Tensor) -> list[TensorDescriptor]:
    return [TensorDescriptor.from_tensor(heads, [1, 1, positions, heads.size(3)]) for heads in tensors]

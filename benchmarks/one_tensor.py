"""The strongest dense rival: a block that keeps one hidden tensor where autograd keeps two.

It keeps only the activation, and for squared ReLU takes its square root in backward. On Hopper it runs on BitSparse's
own matmul, with the activation, its derivative and the bias gradient in the epilogues, so that the two differ in the
packing alone.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from bitsparse.backends import fused_backend
from bitsparse.format import aligned, tile_grid
from bitsparse.hidden import activate
from bitsparse.kernels.hopper import ptx, warp
from bitsparse.kernels.hopper.matmul import Epilogue, matmul


@gluon.jit
def _activate(
    stage: gl.tensor, place: gl.tuple, operands: gl.tuple, COLUMNS: gl.constexpr, OPTIONS: gl.constexpr
) -> None:
    DTYPE: gl.constexpr = operands[0].dtype.element_ty
    z = warp.staged_tile(stage, place)
    for q in gl.static_range(16):
        warp.store_quad(operands[0], place, warp.activate(warp.relu(z[q], DTYPE), OPTIONS[0], DTYPE), q, COLUMNS)


@gluon.jit
def _square_root(pair: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    low, high = ptx.widen(pair, DTYPE)
    PAIR: gl.constexpr = "bf16x2" if DTYPE == gl.bfloat16 else "f16x2"
    return gl.inline_asm_elementwise(
        f"{{ .reg .f32 a, b; sqrt.approx.ftz.f32 a, $1; sqrt.approx.ftz.f32 b, $2; cvt.rn.{PAIR}.f32 $0, b, a; }}",
        "=r,f,f",
        (low, high),
        gl.int32,
        is_pure=True,
        pack=1,
    )


@gluon.jit
def _differentiate(
    stage: gl.tensor, place: gl.tuple, operands: gl.tuple, COLUMNS: gl.constexpr, OPTIONS: gl.constexpr
) -> None:
    DTYPE: gl.constexpr = operands[0].dtype.element_ty
    activations, sums = warp.load_tile(operands[0], place, COLUMNS), warp.no_sums()
    for q in gl.static_range(16):
        r = [_square_root(pair, DTYPE) for pair in activations[q]] if OPTIONS[0] else activations[q]
        grad = warp.staged_quad(stage, place, q)
        sums = warp.differentiate(r, grad, sums, place, operands[1], q, COLUMNS, OPTIONS[0])
    if operands[1][2] is not None:
        warp.store_sums(operands[1][2], sums, place)


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w_up: Tensor, w_down: Tensor, b_up: Tensor | None, b_down: Tensor | None, squared: bool
    ) -> Tensor:
        if fused_backend(x, w_up):
            h = x.new_empty(len(x), len(w_up))
            matmul(aligned(x), aligned(w_up), Epilogue(_activate, (h,), (squared,)), b_by_rows=True, bias=b_up)
        else:
            h = activate(F.linear(x, w_up, b_up).relu_(), squared)
        ctx.squared = squared
        ctx.save_for_backward(x, w_up, w_down, h)
        return F.linear(h, w_down, b_down)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, w_up, w_down, h = ctx.saved_tensors
        need_b_up, need_b_down = ctx.needs_input_grad[3:5]
        dy = aligned(dy)
        if fused_backend(dy, w_down):
            dz = torch.empty_like(h)
            sums = h.new_empty(tile_grid(*h.shape)[0], h.shape[1], dtype=torch.float32) if need_b_up else None
            matmul(
                dy, aligned(w_down), Epilogue(_differentiate, (h, (None, dz, sums)), (ctx.squared,)), b_by_rows=False
            )
        else:
            dz = dy @ w_down
            sums = dz = dz.mul_(h.sqrt().mul_(2)) if ctx.squared else dz.masked_fill_(h == 0, 0)
        db_up = sums.sum(0).type_as(x) if need_b_up and sums is not None else None
        return dz @ w_up, dz.T @ x, dy.T @ h, db_up, dy.sum(0) if need_b_down else None, None


def one_tensor_ffn(
    x: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    activation: str = "relu2",
) -> Tensor:
    y = _Block.apply(x.flatten(0, -2), w_up, w_down, b_up, b_down, activation == "relu2")
    return y.unflatten(0, x.shape[:-1])

"""The functions of `reference` in Triton. Each is one pass over memory, and computes in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import reference

EPSILON = tl.constexpr(reference.EPSILON)
LOG2_E = tl.constexpr(1.4426950408889634)

# ------------------------------------------------------------------------------------------------------------- norms


@triton.jit
def _rows(
    first: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    row, column = first + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return row * WIDTH + column, (row < rows) & (column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def normalize_kernel(
    stream: tl.tensor,
    pending: tl.tensor,
    gains: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    at, inside = _rows(tl.program_id(0).to(tl.int64) * ROWS, rows, ROWS, WIDTH, COLUMNS)
    x = tl.load(stream + at, mask=inside, other=0.0)
    if pending is not None:
        # Rounded first, so that backward finds the same norm from the stored stream.
        x = (x.to(tl.float32) + tl.load(pending + at, mask=inside, other=0.0).to(tl.float32)).to(x.dtype)
        tl.store(total + at, x, mask=inside)
    x = x.to(tl.float32)
    column = tl.arange(0, COLUMNS)[None, :]
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + EPSILON)
    tl.store(normed + at, x * scale * tl.load(gains + column, mask=column < WIDTH), mask=inside)


@triton.jit(do_not_specialize=["rows"])
def normalize_backward_kernel(
    stream: tl.tensor,
    gains: tl.tensor,
    d_normed: tl.tensor,
    d_stream: tl.tensor,
    dx: tl.tensor,
    d_gains: tl.tensor,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    gain = tl.load(gains + column, mask=column < WIDTH, other=0.0)[None, :]
    d_gain = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in tl.range(STEPS, num_stages=3):
        at, inside = _rows((program * STEPS + step) * ROWS, rows, ROWS, WIDTH, COLUMNS)
        x = tl.load(stream + at, mask=inside, other=0.0).to(tl.float32)
        dy = tl.load(d_normed + at, mask=inside, other=0.0).to(tl.float32)
        result = 0.0 if d_stream is None else tl.load(d_stream + at, mask=inside, other=0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + EPSILON)
        unit, d_unit = x * scale, dy * gain
        d_gain += dy * unit
        # dx = (d_unit - unit * mean(d_unit * unit)) * scale
        result += (d_unit - unit * (tl.sum(d_unit * unit, 1, keep_dims=True) / WIDTH)) * scale
        tl.store(dx + at, result, mask=inside)
    tl.store(d_gains + program * WIDTH + column, tl.sum(d_gain, 0), mask=column < WIDTH)


NORM_TUNE = {"ROWS": 4, "WARPS": 4, "BROWS": 2, "BSTEPS": 16, "BWARPS": 4}


def add_and_normalize(stream: Tensor, pending: Tensor | None, gains: Tensor) -> tuple[Tensor, Tensor]:
    stream, width = stream.contiguous(), len(gains)
    total, normed = stream if pending is None else torch.empty_like(stream), torch.empty_like(stream)
    rows, each = stream.numel() // width, NORM_TUNE["ROWS"]
    normalize_kernel[(triton.cdiv(rows, each),)](
        stream,
        _contiguous(pending),
        gains,
        total,
        normed,
        rows,
        width,
        triton.next_power_of_2(width),
        each,
        num_warps=NORM_TUNE["WARPS"],
    )
    return total, normed


def normalize_backward(
    stream: Tensor, gains: Tensor, d_normed: Tensor, d_stream: Tensor | None
) -> tuple[Tensor, Tensor]:
    width, each, steps = len(gains), NORM_TUNE["BROWS"], NORM_TUNE["BSTEPS"]
    rows = stream.numel() // width
    dx, d_gains = torch.empty_like(stream), gains.new_empty(triton.cdiv(rows, each * steps), width)
    normalize_backward_kernel[(len(d_gains),)](
        stream,
        gains,
        d_normed.contiguous(),
        _contiguous(d_stream),
        dx,
        d_gains,
        rows,
        WIDTH=width,
        COLUMNS=triton.next_power_of_2(width),
        ROWS=each,
        STEPS=steps,
        num_warps=NORM_TUNE["BWARPS"],
    )
    return dx, d_gains.sum(0)


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


# ------------------------------------------------------------------------------------------------------------ rotary

ROTARY_TOKENS = tl.constexpr(16)


@triton.jit
def _angles(angular_freq: tl.tensor, positions: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    token = tl.program_id(0).to(tl.int64) * ROTARY_TOKENS + tl.arange(0, ROTARY_TOKENS)[:, None]
    channel = tl.arange(0, HALF)[None, :]
    angle = (token % positions).to(tl.float32) * tl.load(angular_freq + channel)
    return token, channel, tl.cos(angle), tl.sin(angle)


@triton.jit
def _halves(at: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    a, b = tl.load(at, mask=inside, other=0.0), tl.load(at + HALF, mask=inside, other=0.0)
    return a.to(tl.float32), b.to(tl.float32)


@triton.jit
def _unit_halves(at: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    a, b = _halves(at, inside, HALF)
    scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / (2 * HALF) + EPSILON)
    return a * scale, b * scale, scale


@triton.jit(do_not_specialize=["tokens", "positions"])
def rotate_kernel(
    qkv: tl.tensor,
    angular_freq: tl.tensor,
    rotated: tl.tensor,
    tokens: tl.int64,
    positions: tl.int64,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    token, channel, cos, sin = _angles(angular_freq, positions, HALF)
    inside = token < tokens
    for part in tl.static_range(2):
        for head in tl.range(0, WIDTH, 2 * HALF, num_stages=3):
            a, b, _ = _unit_halves(qkv + (token * 3 + part) * WIDTH + head + channel, inside, HALF)
            at = rotated + (part * tokens + token) * WIDTH + head + channel
            tl.store(at, a * cos + b * sin, mask=inside)
            tl.store(at + HALF, b * cos - a * sin, mask=inside)


@triton.jit(do_not_specialize=["tokens", "positions"])
def rotate_backward_kernel(
    qkv: tl.tensor,
    angular_freq: tl.tensor,
    grads: tl.tuple,
    d_qkv: tl.tensor,
    tokens: tl.int64,
    positions: tl.int64,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    token, channel, cos, sin = _angles(angular_freq, positions, HALF)
    inside = token < tokens
    for part in tl.static_range(3):
        for head in tl.range(0, WIDTH, 2 * HALF, num_stages=3):
            at = token * (3 * WIDTH) + part * WIDTH + head + channel
            da, db = _halves(grads[part] + token * WIDTH + head + channel, inside, HALF)
            if part < 2:
                a, b, scale = _unit_halves(qkv + at, inside, HALF)
                da, db = da * cos - db * sin, db * cos + da * sin
                along = tl.sum(da * a + db * b, 1, keep_dims=True) / (2 * HALF)
                da, db = (da - a * along) * scale, (db - b * along) * scale
            tl.store(d_qkv + at, da, mask=inside)
            tl.store(d_qkv + at + HALF, db, mask=inside)


def rotate(qkv: Tensor, angular_freq: Tensor) -> Tensor:
    rotated = qkv.new_empty(2, *qkv[:, :, 0].shape)
    _launch_rotary(rotate_kernel, qkv, angular_freq, rotated)
    return rotated


def rotate_backward(qkv: Tensor, angular_freq: Tensor, dq: Tensor, dk: Tensor, dv: Tensor) -> Tensor:
    d_qkv = qkv.new_empty(qkv.shape)
    _launch_rotary(
        rotate_backward_kernel, qkv, angular_freq, (dq.contiguous(), dk.contiguous(), dv.contiguous()), d_qkv
    )
    return d_qkv


def _launch_rotary(kernel: triton.JITFunction, qkv: Tensor, *others: Tensor | tuple[Tensor, ...]) -> None:
    rows, positions, _, heads, size = qkv.shape
    grid = (triton.cdiv(rows * positions, ROTARY_TOKENS.value),)
    kernel[grid](qkv.contiguous(), *others, rows * positions, positions, WIDTH=heads * size, HALF=size // 2)


# -------------------------------------------------------------------------------------------------------------- head


@triton.jit
def _cap(z: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tuple:
    """The capped logit in bits, and 1 / sqrt(z² + cap²)."""
    inverse = tl.rsqrt(z * z + SOFTCAP * SOFTCAP)
    return z * inverse * (SOFTCAP * LOG2_E), inverse


@triton.jit
def losses_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    log_totals: tl.tensor,
    VOCABULARY: tl.constexpr,
    SOFTCAP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    logits += token * VOCABULARY
    totals = tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, VOCABULARY, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        capped, _ = _cap(tl.load(logits + column, mask=column < VOCABULARY, other=0.0).to(tl.float32), SOFTCAP)
        totals += tl.where(column < VOCABULARY, tl.exp2(capped), 0.0)  # the cap bounds it: no maximum to take out
    log_total = tl.log(tl.sum(totals))
    hit, _ = _cap(tl.load(logits + tl.load(targets + token)).to(tl.float32), SOFTCAP)
    tl.store(log_totals + token, log_total)
    tl.store(losses + token, log_total - hit / LOG2_E)


@triton.jit(do_not_specialize=["tokens"])
def logit_gradient_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    log_totals: tl.tensor,
    sums: tl.tensor,
    tokens: tl.int64,
    VOCABULARY: tl.constexpr,
    SOFTCAP: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    column, band = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1).to(tl.int64)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(STEPS):
        token = (band * STEPS + step) * ROWS + tl.arange(0, ROWS)[:, None]
        at, inside = logits + token * VOCABULARY + column[None, :], (token < tokens) & (column < VOCABULARY)[None, :]
        capped, inverse = _cap(tl.load(at, mask=inside, other=0.0).to(tl.float32), SOFTCAP)
        # A row past the end has no probability and no target.
        log_total = tl.load(log_totals + token, mask=token < tokens, other=float("inf"))
        target = tl.load(targets + token, mask=token < tokens, other=-1).to(tl.int32)
        d_capped = tl.exp2(capped - log_total * LOG2_E) - (column[None, :] == target).to(tl.float32)
        inverse *= SOFTCAP
        grad = d_capped * (inverse * inverse * inverse)  # the cap's slope is cap³ / (z² + cap²)^1.5
        tl.store(at, grad, mask=inside)
        total += grad
    tl.store(sums + band * VOCABULARY + column, tl.sum(total, 0), mask=column < VOCABULARY)


HEAD_TUNE = {"LC": 4096, "LW": 4, "C": 1024, "R": 4, "S": 32, "W": 4}


def capped_losses(logits: Tensor, targets: Tensor, softcap: float) -> tuple[Tensor, Tensor]:
    losses, log_totals = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
    losses_kernel[(len(logits),)](
        logits,
        targets.contiguous(),
        losses,
        log_totals,
        logits.size(1),
        softcap,
        COLUMNS=HEAD_TUNE["LC"],
        num_warps=HEAD_TUNE["LW"],
    )
    return losses, log_totals


def differentiate_logits(logits: Tensor, targets: Tensor, log_totals: Tensor, softcap: float) -> Tensor:
    (tokens, vocabulary), columns, rows, steps = logits.shape, HEAD_TUNE["C"], HEAD_TUNE["R"], HEAD_TUNE["S"]
    sums = log_totals.new_empty(triton.cdiv(tokens, rows * steps), vocabulary)
    logit_gradient_kernel[triton.cdiv(vocabulary, columns), len(sums)](
        logits,
        targets.contiguous(),
        log_totals,
        sums,
        tokens,
        vocabulary,
        softcap,
        columns,
        rows,
        steps,
        num_warps=HEAD_TUNE["W"],
    )
    return sums.sum(0)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    torch.addmm(total, a, b, out_dtype=torch.float32, out=total)

"""Random feed-forward blocks, the dense oracle, and what it means for gradients to equal it."""

import torch
import torch.nn.functional as F
from checks import error


def make_block(rows, width, hidden, dtype, device, biases=True, out=None):
    """x, w_up, w_down, b_up and b_down, then the incoming gradient."""
    rows, out = rows if isinstance(rows, tuple) else (rows,), out or width
    tensors = [
        torch.randn(*rows, width, device=device),
        torch.randn(hidden, width, device=device) * width**-0.5,
        torch.randn(out, hidden, device=device) * hidden**-0.5,
        torch.randn(hidden, device=device) * 0.3 - 0.5 if biases else None,
        torch.randn(out, device=device) if biases else None,
    ]
    block = [None if t is None else t.to(dtype).requires_grad_() for t in tensors]
    return block, torch.randn(*rows, out, device=device).to(dtype)


def dense(x, w_up, w_down, b_up=None, b_down=None, activation="relu2"):
    r = F.linear(x, w_up, b_up).relu()
    return F.linear(r.square() if activation == "relu2" else r, w_down, b_down)


def results(y, block, dy, **options):
    """The output, then the gradient of each tensor that asks for one."""
    return [y.detach(), *torch.autograd.grad(y, [t for t in block if t is not None and t.requires_grad], dy, **options)]


def assert_equal_to_dense(got, block, dy, activation="relu2"):
    """In fp32, within 1e-5. In 16 bits, at most 1.5 times as far from fp32 as dense is."""
    want = results(dense(*block, activation), block, dy)
    wide = [None if t is None else t.detach().float().requires_grad_(t.requires_grad) for t in block]
    exact = results(dense(*wide, activation), wide, dy.float())
    for ours, theirs, truth in zip(got, want, exact, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert error(ours, truth) <= (1e-5 if dy.dtype == torch.float32 else 1.5 * error(theirs, truth))

"""Mamba-2's scan as matrix products, for measuring Nemotron-H without mamba-ssm.

transformers' own fallback writes each product as a broadcast and a sum, which makes temporaries of 8 MiB per token at
the 8B model's sizes: three times all that the model keeps. This gives the same result with 64 KiB per token.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def chunk_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    chunk_size: int,
    D: Tensor,
    dt_bias: Tensor,
    dt_limit: tuple[float, float],
    **_: object,
) -> Tensor:
    """y[t] = C[t] . s[t] + D x[t], where s[t] = exp(A dt[t]) s[t - 1] + dt[t] B[t] x[t] starts from zero.

    Takes the arguments with which the model calls transformers' `mamba2_chunk_scan` when it has no cache.
    Letters: b batch, c and k chunks, t and u places in a chunk, g groups, h heads of a group, p channels, n states.
    """
    length, groups = x.shape[1], B.shape[2]

    def chunks(tensor: Tensor) -> Tensor:
        padding = (0, 0) * (tensor.ndim - 2) + (0, -length % chunk_size)
        return F.pad(tensor.float(), padding).unflatten(1, (-1, chunk_size))

    dt = F.softplus(dt + dt_bias.to(dt.dtype)).clamp(*dt_limit).float()
    inputs = chunks(x * dt[..., None]).unflatten(3, (groups, -1))  # bctghp
    elapsed = chunks(A * dt).unflatten(3, (groups, -1)).cumsum(2)  # bctgh: log decay since the chunk began
    B, C = chunks(B), chunks(C)  # bctgn

    in_chunk = elapsed.movedim(2, -1)
    weights = _decay(in_chunk, in_chunk, 0) * torch.einsum("bctgn,bcugn->bcgtu", C, B)[:, :, :, None]
    y = torch.einsum("bcghtu,bcughp->bctghp", weights, inputs)

    added = torch.einsum("bctghp,bctgn->bcghpn", inputs * (elapsed[:, :, -1:] - elapsed).exp()[..., None], B)
    ends = elapsed[:, :, -1].cumsum(1).movedim(1, -1)  # bghc
    carried = torch.einsum("bghck,bkghpn->bcghpn", _decay(F.pad(ends, (1, -1)), ends, -1), added)
    y = y + torch.einsum("bctgn,bcghpn->bctghp", C, carried) * elapsed.exp()[..., None]
    return y.flatten(3, 4).flatten(1, 2)[:, :length] + D[:, None] * x.float()


def _decay(later: Tensor, earlier: Tensor, diagonal: int) -> Tensor:
    """exp(later[i] - earlier[j]) where j <= i + diagonal, else 0."""
    size = later.shape[-1]
    future = torch.ones(size, size, dtype=torch.bool, device=later.device).triu(diagonal + 1)
    return (later[..., :, None] - earlier[..., None, :]).masked_fill(future, -torch.inf).exp()

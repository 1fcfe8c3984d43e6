"""The head's three matmuls.

With e = exp(cap(z)), a logit's gradient is e * slope / total, less the slope at the target. The left factor, e * slope,
needs no total, and under a cap of 15 it is at most e5m2's largest value, so the first matmul's epilogue writes it with
no scale. It is zero at the target: that one term is far larger than the rest, and is added outside FP8.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels import kernels_for
from ...reference.fp8 import Targets, shuffled
from ...reference.head import IGNORED, Cap, HeadResults, Walk, columns_of
from ...reference.hidden import Up
from ...reference.scaled import E4M3, E5M2, Scaled, matmul, scale_for
from ...storage.format import TILE

_HIGHEST_CAP = 15


def takes(cap: Cap) -> bool:
    """A tanh stays steep for longer, so its left factor would outgrow e5m2."""
    return not cap.is_tanh and cap.limit <= min(cap.width, _HIGHEST_CAP)


def differentiate(up: Up, targets: Tensor, walk: Walk) -> HeadResults:
    """x becomes its own gradient, but for the right factor. The bias gets a gradient only if the weight does.

    The bias is the weight of one more input that is always 1.
    """
    x, weight, bias = up
    steps = kernels_for(x).fp8
    width = x.size(1)
    w8, w8_t = steps.quantize(weight, scale_for(steps.largest_norm(weight), E4M3), E4M3, ("plain", "transposed"))
    longest = steps.largest_norm(x)
    one = w8.scale.new_ones(())
    x_scale = scale_for(longest, E4M3)
    places = shuffled(len(x[walk.chunks[0]]), x.device)
    scales = x_scale.expand(len(places)) * w8.scale
    columns = columns_of(targets)[:, 0]
    longest = longest.clamp(min=1)  # with the bias's input
    counted = targets != IGNORED
    sums = x.new_zeros(len(weight), width + TILE, dtype=torch.float32)
    per_chunk = []
    for chunk in walk.chunks:
        inputs = F.pad(x[chunk], (0, TILE))
        inputs[:, width].fill_(1)
        tokens = len(inputs)
        wanted = columns[chunk]
        (x8,) = steps.quantize(x[chunk], x_scale, E4M3, ("plain",))
        up8 = Up(x8.data, w8.data, bias)
        target_logits, totals, left, left_t = steps.left_factor(up8, scales[:tokens], targets[chunk], walk.cap)
        left.view(torch.uint8).scatter_(1, wanted[:, None], 0)  # which also refuses a target outside the vocabulary
        left_t.view(torch.uint8).view(-1).scatter_(0, places[:tokens].add(wanted, alpha=left_t.size(1)), 0)
        right = counted[chunk] / totals
        at_target = (walk.cap.of(target_logits).exp() - totals) * walk.cap.slope(target_logits)
        per_chunk.append((target_logits, totals, right))

        if walk.trains_weight:
            # Totals differ by many powers of ten, so their inverses need the range of e5m2.
            (folded,) = steps.quantize(inputs, scale_for(right.amax() * longest, E5M2), E5M2, ("shuffled",), right)
            steps.add_product(sums, left_t, folded)
        dx = matmul(Scaled(left, one), w8_t.T, x.dtype)
        # The targets' terms cancel the others on average, and so must have the same rounded weights.
        steps.add_targets(x[chunk], dx, w8, sums, Targets(wanted, at_target, right))
        del left, left_t, dx  # before the next chunk's are made
    target_logits, totals, right = map(torch.cat, zip(*per_chunk, strict=True))
    if not walk.trains_weight:
        return HeadResults(target_logits, totals, right, None, None)
    return HeadResults(target_logits, totals, right, sums[:, :width], sums[:, width])

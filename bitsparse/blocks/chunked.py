"""The head's matmul and the user's own code on its logits, a chunk of tokens at a time.

If just one sum needs a gradient, each chunk's gradients are taken in forward, while its logits exist, and backward only
scales them. Otherwise they depend on what comes later, and backward makes the logits again.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ..kernels import kernels_for
from ..ops import plain_context
from ..reference.lean import Layers
from .gradients import Gradients, first_derivative_only, rows_of, scaled
from .options import Options


class Result(NamedTuple):
    is_sum: bool  # over all tokens. Otherwise it has one value for each
    dtype: torch.dtype
    requires_grad: bool


class Scorer(NamedTuple):
    function: Callable[..., Sequence[Tensor]]  # of a chunk's logits, then its part of each operand
    is_per_token: tuple[bool, ...]  # of each operand
    results: tuple[Result, ...]


class _Walk:
    """One walk through the chunks."""

    def __init__(self, scorer: Scorer, chunk_tokens: int, inputs: Sequence[Any], needs: Sequence[bool]) -> None:
        """The inputs are x, the weight, the bias and the operands. `needs` says which get a gradient."""
        x, weight, bias, *self._operands = inputs
        self._scorer = scorer
        self._x = rows_of(x)
        self._kernels = kernels_for(x)
        self._weight, self._bias = self._kernels.fold(Layers((weight,), (bias,)), x.dtype)
        self._chunks = [slice(start, start + chunk_tokens) for start in range(0, len(x), chunk_tokens)]
        dtypes = [x.dtype] + [torch.float32] * len(inputs[1:])
        self.grads: list[Tensor | None] = [
            tensor.new_zeros(tensor.shape, dtype=dtype) if need else None
            for tensor, dtype, need in zip(inputs, dtypes, needs, strict=True)
        ]

    def run(self, d_results: Sequence[Tensor | None]) -> list[Tensor]:
        """Returns the results. For those that are given a gradient, it adds to `grads`."""
        by_chunk = [self._run_chunk(chunk, d_results) for chunk in self._chunks]
        results = []
        for result, parts in zip(self._scorer.results, zip(*by_chunk, strict=True), strict=True):
            whole = torch.stack(parts).sum() if result.is_sum else torch.cat(parts)
            results.append(whole.to(result.dtype))
        return results

    def _run_chunk(self, chunk: slice, d_results: Sequence[Tensor | None]) -> list[Tensor]:
        places = [chunk if is_per_token else ... for is_per_token in self._scorer.is_per_token]
        logits = F.linear(self._x[chunk], self._weight, self._bias)
        # Copies start at the start of their storage, so that one compiled function serves all full chunks.
        operands = [operand[place].detach().clone() for operand, place in zip(self._operands, places, strict=True)]
        if all(grad is None for grad in d_results):
            return list(self._scorer.function(logits, *operands))

        d_operands = self.grads[3:]
        trained = [at for at, grad in enumerate(d_operands) if grad is not None]
        leaves = [leaf.requires_grad_() for leaf in (logits, *(operands[at] for at in trained))]
        with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, Tensor.detach):  # hides it from outer hooks
            results = self._scorer.function(logits, *operands)
        ends, d_ends = [], []
        for end, grad, result in zip(results, d_results, self._scorer.results, strict=True):
            if grad is not None and end.requires_grad:
                ends.append(end)
                d_ends.append((grad if result.is_sum else grad[chunk]).to(end.dtype))
        if ends:
            d_logits, *d_trained = torch.autograd.grad(ends, leaves, d_ends, materialize_grads=True)
            self._through_matmul(chunk, d_logits.contiguous())
            for at, grad in zip(trained, d_trained, strict=True):
                d_operands[at][places[at]] += grad  # type: ignore[index]
        return [result.detach() for result in results]

    def _through_matmul(self, chunk: slice, d_logits: Tensor) -> None:
        dx, d_weight, d_bias = self.grads[:3]
        if dx is not None:
            torch.mm(d_logits, self._weight, out=dx[chunk])
        if d_weight is not None:
            self._kernels.add_product(d_weight, d_logits.T, self._x[chunk], fresh=False)
        if d_bias is not None:
            d_bias += d_logits.sum(0, dtype=torch.float32)


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Options, scorer: Scorer, training: bool, *inputs: Any) -> tuple[Tensor, ...]:
        trained = [result for result in scorer.results if result.requires_grad]
        ctx.has_grads = training and len(trained) == 1 and trained[0].is_sum
        ctx.scorer = scorer
        ctx.chunk_tokens = options.head_chunk
        ctx.add_to_grad = options.add_to_grad
        ctx.parameters = inputs[1:3]
        ctx.set_materialize_grads(False)
        needs = [ctx.has_grads and need for need in ctx.needs_input_grad[3:]]
        walk = _Walk(scorer, ctx.chunk_tokens, inputs, needs)
        one = inputs[0].new_ones(())
        outputs = walk.run([one if ctx.has_grads and result.requires_grad else None for result in scorer.results])
        ctx.save_for_backward(*walk.grads if ctx.has_grads else inputs)
        pairs = zip(outputs, scorer.results, strict=True)
        ctx.mark_non_differentiable(*[output for output, result in pairs if not result.requires_grad])
        return tuple(outputs)

    @staticmethod
    @first_derivative_only
    def backward(ctx: Any, *d_results: Tensor | None) -> Gradients:
        given = [grad for grad in d_results if grad is not None]
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        with plain_context(given[0]):
            if not ctx.has_grads:
                walk = _Walk(ctx.scorer, ctx.chunk_tokens, ctx.saved_tensors, ctx.needs_input_grad[3:])
                walk.run(d_results)
                return None, None, None, *walk.grads
            dx, d_weight, d_bias, *d_operands = ctx.saved_tensors
            weight, bias = ctx.parameters
            (d_loss,) = given
            d_layer = scaled(weight, d_weight, d_loss, ctx.add_to_grad), scaled(bias, d_bias, d_loss, ctx.add_to_grad)
            dx, *d_operands = (None if grad is None else grad * d_loss for grad in (dx, *d_operands))
            return None, None, None, dx, *d_layer, *d_operands


def score(
    options: Options, scorer: Scorer, x: Tensor, weight: Tensor, bias: Tensor | None, *operands: Tensor
) -> tuple[Tensor, ...]:
    """x is [tokens, width]. A result is a scalar, or [tokens, 1]."""
    with plain_context(x):
        return _Chunked.apply(options, scorer, torch.is_grad_enabled(), x, weight, bias, *operands)

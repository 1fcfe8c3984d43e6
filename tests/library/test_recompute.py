"""Dropping saved tensors in traced graphs."""

import contextlib

import pytest
import torch

from bitsparse.blocks import recompute


def energy(x):
    return x.sin().square().sum()


@pytest.mark.parametrize(
    ("function", "allowed"),
    [
        (energy, True),
        (torch.func.vmap(energy), True),
        (torch.func.grad(energy), False),
        (torch.func.vmap(torch.func.grad(energy)), False),
        (lambda x: torch.func.vjp(torch.sin, x)[1](x)[0], False),
        (torch.func.jacrev(energy), False),
    ],
    ids=["plain", "vmap", "grad", "grad under vmap", "vjp", "jacrev"],
)
def test_a_graph_that_takes_gradients_itself_runs_without_dropping(function, allowed):
    answers = []

    def backend(traced, _):
        answers.append(recompute.allows_dropping(traced))

        def run(*inputs):
            with recompute.dropping() if answers[-1] else contextlib.nullcontext():
                return traced(*inputs)

        return run

    def loss(x):
        return function(x).square().sum()

    torch.compiler.reset()
    x = torch.randn(3, 4, requires_grad=True)
    compiled = torch.compile(loss, backend=backend, fullgraph=True)
    torch.testing.assert_close(torch.autograd.grad(compiled(x), x), torch.autograd.grad(loss(x), x))
    assert answers == [allowed]

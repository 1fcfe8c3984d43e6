"""The matcher on graphs alone, without the tracer. A rewritten graph is also run, and must give what it gave before."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from checks import error
from torch import fx

from bitsparse.blocks.options import Options
from bitsparse.compiler import compat, programs
from bitsparse.compiler.canonical import Form

# A function's arguments are tensors of these shapes, by name.
SHAPES = {
    "x": (2, 8, 8),
    "y": (2, 8, 8),
    "gains": (8,),
    "square": (8, 8),
    "up": (32, 8),
    "down": (8, 32),
}


def inputs_of(function):
    torch.manual_seed(0)
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return [torch.randn(SHAPES[name], requires_grad=True) for name in names]


class _Examples(fx.Interpreter):
    def run_node(self, node):
        node.meta["example_value"] = super().run_node(node)
        return node.meta["example_value"]


def graph_of(function):
    """With fake tensors on its nodes, as the tracer leaves them."""
    module = fx.symbolic_trace(function)
    mode = compat.FakeTensorMode()
    fakes = [mode.from_tensor(tensor) for tensor in inputs_of(function)]
    with mode:
        _Examples(module).run(*fakes)
    return module


def is_one_term(function):
    """Whether the two tensors that it returns are the same mathematics to the matcher."""
    graph = graph_of(function).graph
    first, second = graph.output_node().args[0]
    terms = Form(graph).term_of
    return terms[first] is terms[second]


def norm(x):
    return F.rms_norm(x, (8,), eps=0.01)


ALIKE = {
    "reshapes": lambda x: (x.view(16, 8), x.flatten().unflatten(0, (4, -1)).contiguous()),
    "a transposition and back": lambda x: (x, x.transpose(0, 2).permute(2, 1, 0)),
    "chunks and slices": lambda x: (x.chunk(2, -1)[1], x[..., 4:]),
    "slices around a reshape": lambda x: (x[..., 4:].unflatten(-1, (2, 2))[..., 1, :], x[..., 6:]),
    "squares": lambda x: (x * x, x.square()),
    "roots": lambda x: (x.rsqrt(), x.sqrt().reciprocal()),
    "a difference": lambda x, y: (x - y, x + -y),
    "a quotient": lambda x: (x / 4, 0.25 * x),
    "a cast that is exact": lambda x: (x.bfloat16(), x.bfloat16().float().bfloat16()),
    "a slice before or after a cast": lambda x: (x.bfloat16()[0], x[0].bfloat16()),
    "linear layers": lambda x, up: (F.linear(x, up), x @ up.T),
    "gains inside or after": lambda x, gains: (F.rms_norm(x, (8,), gains, 0.01), norm(x) * gains),
    "a norm by hand": lambda x: (norm(x), x * (x.square().mean(-1, keepdim=True) + 0.01).rsqrt()),
}
UNLIKE = {
    "a transposition": lambda x: (x, x.transpose(1, 2)),
    "other halves": lambda x: (x[..., :4], x[..., 4:]),
    "a rounding": lambda x: (x, x.bfloat16().float()),
    "a detached tensor": lambda x: (x, x.detach()),
    "a matrix and its transpose": lambda x, square: (F.linear(x, square), x @ square),
    "gains by row": lambda x, gains: (x * gains, x * gains[:, None]),
    "another epsilon": lambda x: (norm(x), F.rms_norm(x, (8,), eps=0.02)),
    "a norm of columns": lambda x: (norm(x), x * (x.square().mean(1, keepdim=True) + 0.01).rsqrt()),
    "a mean spread the wrong way": lambda x: (norm(x), x * (x.square().mean(-1)[:, None] + 0.01).rsqrt()),
    "another tensor's norm": lambda x, y: (norm(x), x * (y.square().mean(-1, keepdim=True) + 0.01).rsqrt()),
    "a rounded quotient": lambda x: (x / 4, x.div(4, rounding_mode="floor")),
    "two draws": lambda x: (F.dropout(x), F.dropout(x)),
    "before and after a change": lambda x: ((own := x.clone()).square(), own.mul_(2).square()),
}


@pytest.mark.parametrize("name", ALIKE)
def test_equal_mathematics_is_one_term(name):
    assert is_one_term(ALIKE[name])


@pytest.mark.parametrize("name", UNLIKE)
def test_other_mathematics_is_another_term(name):
    assert not is_one_term(UNLIKE[name])


def mlp(x, up, down, activate=torch.relu):
    return F.linear(activate(F.linear(x, up)), down)


def hidden_lends_its_type_and_shape(x, up, down):
    z = F.linear(norm(x), up)
    total = x + F.linear(z.relu(), down)
    return total.type_as(z).repeat(1, 1, 4).view_as(z)


def hidden_is_returned(x, up, down):
    hidden = F.linear(norm(x), up).relu()
    return torch.cat([x + F.linear(hidden, down), hidden], -1)


def norm_is_used_again(x, up, down):
    normed = norm(x)
    return (x + mlp(normed, up, down)) * normed


def stream_changes_between(x, up, down):
    stream = x.clone()
    branch = mlp(norm(stream.clone()), up, down)
    return stream.mul_(2) + branch


def result_changes_afterwards(x, y, square):
    return (x + F.linear(y, square)).mul_(2)


def rounded(x):
    return x.bfloat16().float()


# Each graph, and the kernels that it gets.
GRAPHS = {
    "an MLP": (lambda x, up, down: x + mlp(norm(x), up, down), {"MLP": 1}),
    "another stream": (lambda x, y, up, down: mlp(norm(x), up, down) + y, {"MLP": 1}),
    "no norm": (lambda x, up, down: x + mlp(x, up, down), {"part of an MLP": 1}),
    "no addition": (lambda x, up, down: mlp(norm(x), up, down), {"part of an MLP": 1}),
    "a norm of another dimension": (
        lambda x, up, down: x + mlp(norm(x.mT).mT, up, down),
        {"part of an MLP": 1},
    ),
    "a rounded norm": (lambda x, up, down: x + mlp(rounded(norm(x)), up, down), {"part of an MLP": 1}),
    "a rounded activation": (
        lambda x, up, down: x + mlp(norm(x), up, down, lambda z: rounded(z.relu())),
        {"projection": 1},
    ),
    "a square before the ReLU": (
        lambda x, up, down: x + mlp(norm(x), up, down, lambda z: z.square().relu()),
        {"projection": 1},
    ),
    "a hidden tensor that lends its type and shape": (hidden_lends_its_type_and_shape, {"MLP": 1}),
    "a hidden tensor that is returned": (hidden_is_returned, {"projection": 1}),
    "a norm that is used again": (norm_is_used_again, {"MLP": 1}),
    "a stream that changes before the addition": (stream_changes_between, {"part of an MLP": 1}),
    "a projection": (lambda x, y, square: x + y @ square.T, {"projection": 1}),
    "a projection that changes afterwards": (result_changes_afterwards, {}),
    "a scaled projection": (lambda x, y, square: torch.add(x, F.linear(y, square), alpha=2), {}),
    "a matrix that is transposed and then cast": (
        lambda x, y, square: x + y @ square.T.type_as(y),
        {"projection": 1},
    ),
    "a norm alone": (lambda x, gains: norm(x) * gains, {}),
}


def results_of(run, inputs):
    output = run(*inputs)
    return output, *torch.autograd.grad(output.square().sum(), inputs)


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_gets_its_kernels_and_computes_what_it_did(name):
    function, kernels = GRAPHS[name]
    program = programs.build(programs.Plan(lean=True, inductor=False), graph_of(function))
    got = results_of(lambda *inputs: program(Options(), *inputs), inputs_of(function))
    want = results_of(function, inputs_of(function))
    assert max(map(error, got, want)) < 1e-5
    assert program.pieces.counts == Counter(kernels)


def test_what_a_kernel_replaces_no_longer_runs():
    function, _ = GRAPHS["an MLP"]
    program = programs.build(programs.Plan(lean=True, inductor=False), graph_of(function))
    left = {node.target for node in program.run.__self__.graph.nodes}
    assert {F.linear, torch.relu} <= {node.target for node in graph_of(function).graph.nodes}
    assert not left & {F.linear, torch.relu, F.rms_norm, torch.rms_norm}


def test_a_match_says_how_much_the_arena_has_to_hold():
    def two_turns(x, up, down):
        x = x + mlp(norm(x), up, down)
        return x + mlp(norm(x), up, down)

    pieces = programs.build(programs.Plan(lean=True, inductor=False), graph_of(two_turns)).pieces
    assert pieces.hidden_values == 2 * (2 * 8 * 32)
    assert pieces.hidden_bytes == 4 * pieces.hidden_values

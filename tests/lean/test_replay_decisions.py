"""When a pass is replayed, and how its gradients reach the parameters. A stand-in for the CUDA graphs runs on a CPU."""

from collections import Counter

import pytest
import torch
from torch import nn

from bitsparse.blocks.options import Options
from bitsparse.compiler import flat, graphs, replay
from bitsparse.compiler.pieces import Pieces
from bitsparse.compiler.programs import Program


class FakeGraphs:
    failure = None
    captures = Counter()

    def __init__(self, program, inputs, options, parameters):
        self.captures[program] += 1
        self.in_use = False
        if self.failure:
            raise self.failure

    def is_in_use(self):
        return self.in_use

    def run(self, inputs):
        return "replayed"


@pytest.fixture
def passes(monkeypatch):
    monkeypatch.setattr(replay, "Graphs", FakeGraphs)
    model = nn.Linear(2, 2)
    options = Options()
    decider = replay.Replay(model, options)

    def run(count, program, x=None, obstacle=""):
        inputs = (torch.ones(2) if x is None else x, *model.parameters())
        return [decider(program, inputs, obstacle) for _ in range(count)]

    run.model, run.options, run.decider = model, options, decider
    return run


def new_program():
    return Program(lambda *_: "eager", Pieces(), False)


FRESH = ["eager", "eager", "replayed", "replayed"]


def test_a_pass_is_captured_once_after_two_eager_ones(passes):
    program = new_program()
    assert passes(4, program) == FRESH and FakeGraphs.captures[program] == 1 and not passes.decider.why_not


def test_an_odd_pass_between_the_usual_ones_does_not_cost_their_capture(passes):
    usual, odd = new_program(), new_program()
    passes(3, usual)
    for _ in range(5):
        assert passes(1, odd) + passes(1, usual) == ["eager", "replayed"]


def test_a_moved_parameter_or_another_option_is_captured_anew_but_not_for_ever(passes):
    program = new_program()
    passes(3, program)
    passes.model.weight.data = passes.model.weight.data.clone()
    assert passes(4, program) == FRESH
    passes.options.head_chunk = 7
    assert passes(4, program) == FRESH
    passes.options.head_chunk = 9
    assert set(passes(4, program)) == {"eager"} and "keep changing" in passes.decider.why_not


def test_what_a_replay_would_get_wrong_runs_eagerly(passes):
    program = new_program()
    passes(3, program)
    assert passes(1, program, obstacle="a reason") == ["eager"] and passes.decider.why_not == "a reason"
    with torch.autograd.graph.save_on_cpu():
        assert passes(1, program) == ["eager"]
    passes.decider._graphs.in_use = True
    assert passes(1, program) == ["eager"] and "waits for its backward" in passes.decider.why_not
    passes.decider._graphs.in_use = False
    assert passes(1, program) == ["replayed"]
    assert set(passes(4, new_program(), x=torch.ones(2, requires_grad=True))) == {"eager"}


@pytest.mark.parametrize("failure", [RuntimeError("no"), torch.OutOfMemoryError("no")], ids=["error", "memory"])
def test_a_capture_that_fails_is_not_tried_again(passes, monkeypatch, failure):
    monkeypatch.setattr(FakeGraphs, "failure", failure)
    program = new_program()
    assert set(passes(6, program)) == {"eager"} and FakeGraphs.captures[program] == 1
    assert passes.decider.why_not == "the capture failed: no"
    assert passes.decider.ran_out_of_memory == isinstance(failure, torch.OutOfMemoryError)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w: (x * w).sum(), ""),
        (lambda x, w: (x.add_(1) * w).sum(), "may change"),
        (lambda x, w: ((x * w).sum(), (x + w).sum()), "just one tensor that needs a gradient"),
        (lambda x, w: ((x * w).sum(), x[0]), "the pass returns"),
        (lambda x, w: (x * w).repeat(2**24), "large tensors"),
    ],
)
def test_obstacles_are_found_in_the_trace(function, reason):
    found = []

    def backend(module, _):
        found.extend([replay.obstacle(module), replay.obstacle_on_any_device(module)])
        return module

    torch.compile(function, backend=backend, fullgraph=True)(torch.ones(2), torch.ones(2, requires_grad=True))
    assert "on the CPU" in found[0] and reason in found[1] and bool(found[1]) == bool(reason)


class AddsOne(torch.autograd.Function):
    """Its backward graph adds 1 to every gradient."""

    @staticmethod
    def forward(ctx, buffers, *parameters):
        ctx.buffers, ctx.parameters = buffers, list(parameters)
        return torch.zeros(())

    @staticmethod
    def backward(ctx, _):
        def add():
            for place in ctx.buffers.places.values():
                place.data += 1

        return None, *ctx.buffers.deliver(ctx.parameters, add)


def test_gradients_accumulate_in_their_buffers_and_one_that_is_held_stays_as_it_is():
    model = nn.Linear(3, 2)
    parameters = list(model.parameters())
    buffers = graphs.Gradients(parameters)

    def gradients_after(passes):
        for _ in range(passes):
            AddsOne.apply(buffers, *parameters).backward()
        return {value for parameter in parameters for value in parameter.grad.flatten().tolist()}

    for _ in range(2):
        model.zero_grad()
        assert gradients_after(3) == {3}
        assert flat.buckets(parameters)[0].gather().data_ptr() == buffers.buffers[0].data_ptr()
    held = model.weight.grad
    model.zero_grad()
    assert gradients_after(2) == {2} and (held == 3).all()
    (asked,) = torch.autograd.grad(AddsOne.apply(buffers, *parameters), model.bias)
    assert (asked == 1).all() and gradients_after(0) == {2}

"""A block that has run must notice whatever changes before its next call."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from patch_support import HIDDEN, WIDTH, assert_equal_gradients, gradients, pair, rows, square_loss
from torch import nn
from torch.nn.utils import parametrize

import bitsparse

pytestmark = pytest.mark.filterwarnings("ignore:The BitSparse patch")


class Switched(nn.Module):
    def __init__(self):
        super().__init__()
        self.squared = False

    def forward(self, x):
        return x.relu().square() if self.squared else x.relu()


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * F.linear(x, self.weight, self.bias)


def block():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, HIDDEN), Switched(), nn.Linear(HIDDEN, WIDTH))


CHANGES = {
    "a switch": lambda model: setattr(model[1], "squared", True),
    "another activation": lambda model: model.__setitem__(1, nn.GELU()),
    "another layer": lambda model: model.append(nn.Tanh()),
    "a layer less": lambda model: model.__delitem__(2),
    "another class": lambda model: setattr(model[0], "__class__", Doubling),
    "a forward on the instance": lambda model: setattr(model[1], "forward", torch.sigmoid),
    "a hook": lambda model: model[2].register_forward_hook(lambda layer, x, y: 3 * y),
    "a parametrization": lambda model: parametrize.register_parametrization(model[0], "weight", nn.Tanh()),
    "an empty slot": lambda model: model[2].add_module("spare", None),
    "no bias": lambda model: setattr(model[0], "bias", None),
    "another weight": lambda model: setattr(model[2], "weight", nn.Parameter(model[2].weight.detach().flip(0))),
    "frozen": lambda model: model[0].requires_grad_(False),
    "frozen above": lambda model: model[2].requires_grad_(False),
    "a frozen bias": lambda model: model[0].bias.requires_grad_(False),
    "a weight beside the parameter": lambda model: vars(model[2]).update(weight=model[2].weight.detach().flip(0)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_some_calls_is_what_trains(name):
    dense, patched = pair(block())
    for _ in range(2):
        gradients(patched, square_loss(patched))
    for model in dense, patched:
        CHANGES[name](model)
    for _ in range(2):
        assert_equal_gradients(gradients(patched, square_loss(patched)), gradients(dense, square_loss(dense)))


def test_a_hook_on_every_module_runs():
    dense, patched = pair(block())
    patched(rows())
    with nn.modules.module.register_module_forward_hook(lambda layer, x, y: 2 * y):
        assert_equal_gradients(gradients(patched, square_loss(patched)), gradients(dense, square_loss(dense)))


def test_another_type_or_autocast_is_planned_anew():
    dense, patched = pair(block())
    patched(rows())
    with torch.autocast("cpu"):
        assert patched(rows()).dtype == torch.bfloat16
    assert patched(rows()[:0]).shape == dense(rows()[:0]).shape
    assert torch.equal(patched.double()(rows().double()), dense.double()(rows().double()))
    assert {row.path for row in bitsparse.report(patched).values()} != {"fused"}


def test_a_block_that_has_run_keeps_no_replaced_weight():
    _, patched = pair(block())
    patched(rows())
    patched(rows()[:5]).sum().backward()
    assert [row.path for row in bitsparse.report(patched).values()] == ["fused"]
    weight = weakref.ref(patched[0].weight)
    patched[0] = copy.deepcopy(patched[0])
    assert weight() is None

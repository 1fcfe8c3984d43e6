"""Which path a block takes, and what patching leaves alone. Needs only torch."""

import copy
import functools
import io
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from patch_support import (
    HIDDEN,
    WIDTH,
    assert_equal_gradients,
    compare,
    fused_calls,
    gradients,
    mlp,
    no_garbage_collection,
    pair,
    rows,
    square_loss,
    stack,
)
from torch import nn

import bitsparse


class Squared(nn.Module):
    def forward(self, x):
        r = F.relu(x)
        return r * r


def squared_relu(z):
    return z.relu().square()


def block(forward):
    torch.manual_seed(0)
    module = type("Block", (nn.Module,), {"forward": forward, "sparsify": lambda self, z: squared_relu(z)})()
    module.up, module.gate, module.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
    module.act, module.scale = nn.ReLU(), 1.0
    module.norm, module.dropout, module.idle = nn.LayerNorm(WIDTH), nn.Dropout(), nn.Dropout(0.0)
    return module


def in_full_precision(self, x):
    with torch.autocast("cpu", enabled=False):
        return self.down(self.act(self.up(x)))


PLAIN = {
    "module": lambda self, x: self.down(self.act(self.up(x))),
    "functional": lambda self, x: self.down(F.relu(self.up(x), inplace=True)),
    "methods": lambda self, x: self.down(self.up(x).relu().square()),
    "power": lambda self, x: self.down(torch.relu(self.up(x)) ** 2),
    "torch.pow": lambda self, x: self.down(torch.pow(self.act(self.up(x)), 2)),
    "clamp": lambda self, x: self.down(self.up(x).clamp(min=0).square()),
    "torch.clamp_min": lambda self, x: self.down(torch.clamp_min(self.up(x), 0.0) ** 2),
    "layers around": lambda self, x: self.dropout(self.down(self.act(self.up(self.norm(x))))),
    "idle dropout": lambda self, x: self.idle(self.down(self.idle(self.act(self.up(x))))),
}
NOT_PLAIN = {
    "dropout between": lambda self, x: self.down(self.dropout(self.act(self.up(x)))),
    "clamp without a square": lambda self, x: self.down(self.up(x).clamp(min=0)),
    "clamp from both sides": lambda self, x: self.down(self.up(x).clamp(0, 0.5).square()),
    "gated": lambda self, x: self.down(self.act(self.gate(x)) * self.up(x)),
    "gated by itself": lambda self, x: self.down(self.act(z := self.up(x)) * z),
    "two relus": lambda self, x: self.down(self.act(self.gate(x)) * self.act(self.up(x))),
    "residual": lambda self, x: x + self.down(self.act(self.up(x))),
    "cube": lambda self, x: self.down(self.act(self.up(x)) ** 3),
    "flag": lambda self, x: self.down(self.act(self.up(x))) if self.training else x,
    "scaled": lambda self, x: self.down(self.act(self.up(x)) * self.scale),
    "type test": lambda self, x: self.down(self.act(self.up(2 * x if isinstance(x, torch.Tensor) else x))),
    "optional argument": lambda self, x, skip=False: x if skip else self.down(self.act(self.up(x))),
    "autocast region": in_full_precision,
}


@pytest.mark.parametrize("name", PLAIN | NOT_PLAIN)
def test_path_follows_what_forward_does(name):
    before, after = compare(*pair(block((PLAIN | NOT_PLAIN)[name])), square_loss, int(name in PLAIN))
    assert after < before


@pytest.mark.parametrize(
    ("make", "fused"),
    [
        (mlp, 1),
        (lambda: nn.Sequential(nn.Linear(WIDTH, HIDDEN, bias=False), Squared(), nn.Linear(HIDDEN, 7)), 1),
        (lambda: nn.Sequential(nn.LayerNorm(WIDTH), *mlp(), nn.Dropout(inplace=True), *mlp()), 2),
        (lambda: mlp(nn.Dropout()), 0),
        (lambda: mlp(nn.Linear(HIDDEN, HIDDEN), nn.ReLU(inplace=True)), 0),
        (lambda: nn.TransformerEncoderLayer(WIDTH, 2, HIDDEN), 0),
    ],
)
def test_torch_modules(make, fused):
    torch.manual_seed(0)
    before, after = compare(*pair(make()), square_loss, fused)
    assert after < before


@pytest.mark.parametrize("activation", [nn.GELU, nn.SiLU, nn.LeakyReLU, nn.ReLU6])
def test_other_activations_are_refused(activation):
    with pytest.raises(ValueError, match=f"nothing to compress.*{activation.__name__}"):
        bitsparse.patch(nn.Sequential(nn.Linear(4, 8), activation(), nn.Linear(8, 4)))


def without_its_relu_module(forward):
    module = block(forward)
    del module.act
    return module


def with_a_function_attribute():
    module = without_its_relu_module(lambda self, x: self.down(self.function(self.up(x))))
    module.function = squared_relu
    return module


class MatricesOfOneShape(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.randn(HIDDEN, WIDTH)) for _ in range(2))

    def forward(self, x):
        return (x @ self.up.T).relu().square() @ self.down


@pytest.mark.parametrize(
    ("make", "fused"),
    [
        (lambda: without_its_relu_module(lambda self, x: self.down(squared_relu(self.up(x)))), 0),
        (lambda: without_its_relu_module(lambda self, x: self.down(self.sparsify(self.up(x)))), 0),
        (lambda: without_its_relu_module(PLAIN["clamp"]), 1),
        (with_a_function_attribute, 0),
        (MatricesOfOneShape, 0),
    ],
    ids=["function", "method", "clamp", "attribute", "bare matrices"],
)
def test_a_relu_is_found_however_it_is_written(make, fused):
    torch.manual_seed(0)
    before, after = compare(*pair(make()), square_loss, fused)
    assert after < 0.8 * before


def test_a_clamp_that_makes_no_zeros_is_no_relu():
    with pytest.raises(ValueError, match="nothing to compress"):
        bitsparse.patch(without_its_relu_module(lambda self, x: self.down(F.gelu(self.up(x))).clamp(-9, 9)))


def test_dropout_between_the_layers_is_fused_only_while_it_is_idle():
    dense, patched = pair(mlp(nn.Dropout()).eval())
    compare(dense, patched, square_loss, 1)
    compare(dense.train(), patched.train(), square_loss, 0)


def test_bad_arguments():
    with pytest.raises(TypeError, match="torch.nn.Module, got dict"):
        bitsparse.patch({})
    with pytest.raises(ValueError, match="not patched"):
        bitsparse.arena_stats(mlp())


class Int8Linear(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.weight = nn.Buffer((linear.weight.detach() * 512).round().to(torch.int8))

    def forward(self, x):
        return F.linear(x, self.weight / 512)


CHANGES = {
    "forward hook": lambda m: m[1].register_forward_hook(lambda _, args, out: out * 3),
    "pre-hook": lambda m: m[2].register_forward_pre_hook(lambda _, args: (args[0] * 3,)),
    "backward hook": lambda m: m[2].register_full_backward_hook(lambda _, grads, __: (grads[0] * 3,)),
    "own forward": lambda m: setattr(m[0], "forward", lambda x: F.linear(x, 3 * m[0].weight)),
    "parametrized": lambda m: nn.utils.parametrizations.weight_norm(m[0]),
    "quantised": lambda m: m.__setitem__(2, Int8Linear(m[2])),
    "activation swapped": lambda m: m.__setitem__(1, Squared()),
    "layer added": lambda m: m.append(nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_after_patching_are_respected(change):
    dense, patched = pair(stack(1)[0])
    for model in dense, patched:
        CHANGES[change](model)
    before, after = compare(dense, patched, square_loss, int(change in ("activation swapped", "layer added")))
    assert after < before


def test_global_hooks_see_every_layer():
    _, model = pair(mlp())
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        assert fused_calls(model) == 0
    assert seen == [*model, model]
    assert fused_calls(model) == 1


def test_one_instance_twice_and_undone():
    model, other = stack(), stack()
    attributes = [set(vars(module)) for module in model.modules()]
    assert bitsparse.patch(model) == bitsparse.patch(model) == ["0", "1", "2"]
    assert (fused_calls(model), fused_calls(other)) == (3, 0)
    assert [type(module) for module in model.modules()] == [type(module) for module in other.modules()]

    loss = square_loss(model)
    assert bitsparse.unpatch(model) == ["0", "1", "2"]
    assert_equal_gradients(gradients(model, loss), gradients(other, square_loss(other)))
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert fused_calls(model) == 0
    assert bitsparse.unpatch(model) == []


@pytest.mark.parametrize("patch_first", [True, False])
def test_another_wrapper_of_forward_stays(patch_first):
    dense, model = stack(1)[0], stack(1)[0]
    if patch_first:
        bitsparse.patch(model)
    inner = model.forward
    model.forward = functools.wraps(inner)(lambda x: 2 * inner(x))
    bitsparse.patch(model)
    torch.testing.assert_close(model(rows()), 2 * dense(rows()))
    bitsparse.unpatch(model)
    assert torch.equal(model(rows()), 2 * dense(rows()))
    assert fused_calls(model) == 0


def through_pickle(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
def test_a_copy_is_patched_and_independent(duplicate):
    dense, model = pair(stack())
    loss = square_loss(model)
    twin = duplicate(model)
    assert bitsparse.arena_stats(twin) == {}
    with torch.no_grad():
        for parameter in *twin.parameters(), *dense.parameters():
            parameter.mul_(2)
    compare(dense, twin, square_loss, 3)
    original = stack()
    assert_equal_gradients(gradients(model, loss), gradients(original, square_loss(original)))


def test_data_parallel_replica_runs_its_own_layers():
    _, model = pair(mlp())
    replica, other = model._replicate_for_data_parallel(), mlp()
    replica._modules.update(other._modules)
    torch.testing.assert_close(replica(rows()), other(rows()))
    assert fused_calls(replica) == 1


@pytest.mark.parametrize(("dtype", "fused"), [(torch.bfloat16, 3), (torch.float64, 0)])
def test_to(dtype, fused):
    dense, model = (m.to(dtype) for m in pair(stack()))
    torch.testing.assert_close(model(rows().to(dtype)), dense(rows().to(dtype)))
    assert fused_calls(model, lambda m: m(rows().to(dtype)).sum()) == fused


def test_patched_on_the_meta_device():
    with torch.device("meta"):
        model = stack()
    bitsparse.patch(model)
    assert model(rows().to("meta")).shape == rows().shape
    model.to_empty(device="cpu").load_state_dict(stack().state_dict())
    compare(stack(), model, square_loss, 3)


def test_lazy_layers():
    model = nn.Sequential(nn.LazyLinear(HIDDEN), nn.ReLU(), nn.LazyLinear(WIDTH))
    assert bitsparse.patch(model) == [""]
    assert [fused_calls(model), fused_calls(model)] == [0, 1]


def test_unusual_calls():
    dense, model = pair(stack(1)[0])
    assert fused_calls(model, lambda m: m(input=rows()).sum()) == 1
    for x in rows(0), rows()[0], rows().view(4, 16, WIDTH).transpose(0, 1):
        torch.testing.assert_close(model(x), dense(x))
    actual, expected = (torch.func.grad(lambda x, m=m: m(x).sum())(rows()) for m in (model, dense))
    assert torch.equal(actual, expected)


def test_deleting_the_model_frees_it_at_once():
    model = pair(stack())[1]
    square_loss(model).backward()
    weight = weakref.ref(model[0][0].weight)
    with no_garbage_collection():
        del model
        assert weight() is None


def test_transformers_is_optional():
    script = (
        "import sys; sys.modules.update(transformers=None, peft=None); import bitsparse; from torch import nn;"
        "print(bitsparse.patch(nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 2))))"
    )
    root = Path(bitsparse.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True) == "['']\n"

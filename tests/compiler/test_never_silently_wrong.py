"""What a version counter or the tracer's guards would miss is either right or refused by name."""

import pytest
import torch
import torch.nn.functional as F
from checks import error, saved_by
from small_gpt import (
    EVERY_PIECE,
    GPT,
    HIDDEN,
    ROWS,
    SEQ_LEN,
    WIDTH,
    assert_close,
    assert_plain_gradients,
    batch,
    compiled,
    counts,
    gradients,
    variant,
)
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import bitsparse
from bitsparse.compiler.models import runner_of


def assign_a_weights_data(self, x):
    self.up.weight.data = self.up.weight.data.clamp(-0.05, 0.05)
    return GPT.mlp(self, x)


def clip_a_weights_data(self, x):
    self.down.weight.data.clamp_(-0.05, 0.05)
    return GPT.mlp(self, x)


def double_the_norms_data(self, x):
    x.data.mul_(2)
    return GPT.mlp(self, x)


def write_to_a_view_of_the_norm(self, x):
    x[..., :4] = 0
    return GPT.mlp(self, x)


@torch.library.custom_op("never_silently_wrong::double", mutates_args=["x"])
def double(x: torch.Tensor) -> None:
    x.mul_(2)


def call_a_custom_operation(self, x):
    double(x.detach())
    return GPT.mlp(self, x)


@pytest.mark.parametrize(
    "mlp",
    [
        assign_a_weights_data,
        clip_a_weights_data,
        double_the_norms_data,
        write_to_a_view_of_the_norm,
        call_a_custom_operation,
    ],
)
def test_a_change_in_place_takes_effect(mlp):
    assert_plain_gradients(variant(mlp=mlp))


@pytest.mark.gpu
@pytest.mark.parametrize("inductor", [False, True])
def test_a_triton_kernel_that_changes_a_norm_in_place_takes_effect(inductor):
    from doubling_kernel import double_rows

    def mlp(self, x):
        double_rows[(ROWS * SEQ_LEN,)](x, WIDTH)
        return GPT.mlp(self, x)

    def angles(self, count):
        return torch.arange(count, dtype=torch.float32, device="cuda")[:, None, None] * self.frequencies

    plain = variant(mlp=mlp, angles=angles)().cuda()
    model = bitsparse.compile(plain, inductor=inductor)
    inputs = batch().cuda()
    want = plain(*inputs)
    assert error(variant(angles=angles)().cuda()(*inputs), want) > 2e-3
    for _ in range(4):  # past the pass that would be captured
        got = model(*inputs)
        got.backward()
        assert error(got, want) < 2e-4
    assert counts(model)["head"] == 1
    assert not counts(model)["MLP"]


class Schedule:
    share = 1.0

    @staticmethod
    def scaled(x):
        return x


SCHEDULE = Schedule()


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x * type(self).share,
        lambda self, x: x * self.share,
        lambda self, x: x * Schedule.share,
        lambda self, x: x * SCHEDULE.share,
        lambda self, x: 1.0 * Schedule.scaled(x),
    ],
    ids=["its own class", "through self", "another class", "through an instance", "a method"],
)
def test_a_class_that_changes_during_a_run_is_followed(forward, monkeypatch):
    kind = type("Scaling", (nn.Module,), {"forward": forward, "share": 1.0})
    model = compiled(nn.Sequential(kind()))
    assert model(torch.ones(1)) == 1
    kind.share = 0.5
    monkeypatch.setattr(Schedule, "share", 0.5)
    monkeypatch.setattr(Schedule, "scaled", staticmethod(lambda x: 0.5 * x))
    assert model(torch.ones(1)) == 0.5
    assert not runner_of(model).why_not_whole


def clip(grad):
    grad.data.clamp_(-0.01, 0.01)


def set_hook(x):
    x.register_hook(clip)


@pytest.mark.parametrize("is_traced", [True, False])
def test_a_hook_that_clips_the_streams_gradient_reaches_the_bias_before_it(is_traced):
    hook = set_hook if is_traced else torch.compiler.disable(set_hook)

    def block(self, x):
        x = x + self.attention(self.norm(x, self.attention_gains))
        hook(x)
        return x + self.mlp(self.norm(x, self.mlp_gains))

    model = assert_plain_gradients(variant(block=block))
    if not is_traced:  # The hook lies between two kernels, which would hand each other the gradient's column sums.
        assert counts(model) == EVERY_PIECE


def halve(grads):
    return tuple(None if grad is None else grad / 2 for grad in grads)


def test_a_hook_on_a_parameters_accumulator_sees_every_pass():
    plain = GPT()
    model = compiled(GPT())
    parameters = [*plain.parameters(), *model.parameters()]
    accumulators = [torch.autograd.graph.get_gradient_edge(parameter).node for parameter in parameters]
    for accumulator in accumulators:
        accumulator.register_prehook(halve)
    assert_close(gradients(model), gradients(plain))
    assert counts(model) == EVERY_PIECE


def test_a_hook_on_a_parameter_sees_every_pass():
    plain = GPT()
    model = compiled(GPT())
    gradients(model)
    for parameter in [*plain.parameters(), *model.parameters()]:
        parameter.register_hook(torch.sign)
    assert_close(gradients(model), gradients(plain))
    assert counts(model) == EVERY_PIECE


def hessian_times_ones(model):
    parameters = list(model.parameters())
    with sdpa_kernel(SDPBackend.MATH):
        grads = torch.autograd.grad(model(*batch()), parameters, create_graph=True)
    products = torch.autograd.grad(sum(grad.sum() for grad in grads), parameters, materialize_grads=True)
    return torch.cat([product.flatten() for product in products])


@pytest.mark.parametrize(
    ("members", "arguments"),
    [({}, {}), ({"cap": lambda self, z: z.sin()}, {}), ({}, {"lean": False})],
    ids=["every kernel", "the head as written", "the cache alone"],
)
def test_a_second_derivative_is_refused(members, arguments):
    model = compiled(variant(**members)(), **arguments)
    with pytest.raises(RuntimeError, match="second derivative|double backward"):
        hessian_times_ones(model)


def test_without_kernels_a_second_derivative_is_right():
    model = compiled(GPT(), lean=False, ffn_cache="dense")
    assert error(hessian_times_ones(model), hessian_times_ones(GPT())) < 1e-5


def test_batched_gradients_are_refused():
    model = compiled(GPT())
    with pytest.raises(RuntimeError, match="batched gradients"):
        torch.autograd.grad(model(*batch()), model.up.weight, torch.ones(2), is_grads_batched=True)


def test_a_func_transform_around_the_model_is_right():
    def by_func(model):
        def loss(parameters):
            return torch.func.functional_call(model, parameters, tuple(batch()))

        return torch.func.grad(loss)(dict(model.named_parameters()))

    assert_close(by_func(compiled(GPT())), by_func(GPT()))


def test_forward_mode_is_right():
    def slope(model):
        with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
            dual = forward_ad.make_dual(model.up.weight, torch.ones(HIDDEN, WIDTH))
            loss = torch.func.functional_call(model, {"up.weight": dual}, tuple(batch()))
            return forward_ad.unpack_dual(loss).tangent

    assert error(slope(compiled(GPT())), slope(GPT())) < 1e-5


@pytest.mark.parametrize("attention_cache", ["keep", "recompute"])
def test_a_func_transform_inside_the_model_is_right(attention_cache):
    def mlp(self, x):
        return 0.1 * torch.func.grad(lambda x: GPT.mlp(self, x).square().sum())(x)

    assert_plain_gradients(variant(mlp=mlp), attention_cache=attention_cache)


def test_a_checkpoint_keeps_less_and_keeps_the_kernels():
    def kept(model):
        saved = saved_by(lambda: model(*batch()))
        return sum(tensor.nbytes for tensor in saved if not isinstance(tensor, nn.Parameter))

    def block(self, x):
        return checkpoint(GPT.block, self, x, use_reentrant=False)

    checkpointed = assert_plain_gradients(variant(block=block))
    usual = assert_plain_gradients(GPT)
    assert counts(checkpointed) == EVERY_PIECE
    stream_bytes = 4 * ROWS * SEQ_LEN * WIDTH
    assert kept(checkpointed) < kept(usual) - 4 * stream_bytes


def test_looped_blocks_get_an_arena_for_every_turn():
    def block(self, x):
        for _ in range(3):
            x = GPT.block(self, x)
        return x

    model = assert_plain_gradients(variant(block=block), arena_density=0.75)
    stats = runner_of(model).options.arena.stats()
    assert stats.tiles
    assert not stats.missed_tiles
    assert bitsparse.report(model)["MLP"] == (3, ())


class SwiGLU(GPT):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, HIDDEN)

    def mlp(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Experts(GPT):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 4)
        self.ups = nn.Parameter(torch.randn(4, WIDTH, WIDTH) / 8)
        self.downs = nn.Parameter(torch.randn(4, WIDTH, WIDTH) / 8)

    def mlp(self, x):
        weights, chosen = self.router(x).sigmoid().topk(2)
        return bitsparse.routed_ffn(x, self.ups, self.downs, chosen, weights)


@pytest.mark.parametrize("kind", [SwiGLU, Experts])
def test_another_kind_of_mlp_runs_as_written_between_the_kernels(kind):
    model = assert_plain_gradients(kind)
    assert not counts(model)["MLP"]
    assert counts(model)["qkv"] == counts(model)["head"] == 1
